"""Gradient accumulation that gives the whole batch's gradient, however many micro-batches it comes in."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..layers.linear import Float8Linear
from ..weights.state import Hold
from .long_sums import SumsAside
from .weighing import as_zero, counted_targets, mean_over_ranks, shares_of

Batch = TypeVar("Batch")

# A bf16 sum of this many gradients errs by 1% at most, which is when they are all alike.
_MOST_SUMMED_IN_16_BITS = 16


def accumulate_gradients(
    model: nn.Module,
    micro_batches: Sequence[Batch],
    loss_fn: Callable[[Batch], Tensor],
    weights: Sequence[float | Tensor] | Tensor | None = None,
) -> Tensor:
    """Runs `loss_fn` and backward for each micro-batch, for the gradients of the mean loss, which it returns.

    With `weights`, the mean is weighted, and spans the data-parallel ranks. Dicts with integer `labels` and
    no `num_items_in_batch` weigh by default as their counted targets.
    """
    batches = list(micro_batches)
    if not batches:
        raise ValueError("accumulate_gradients needs at least one micro-batch")
    weights = counted_targets(model, batches) if weights is None else weights
    shares = None if weights is None else shares_of(model, weights, len(batches))
    is_empty = [False] * len(batches) if shares is None else (shares == 0).tolist()
    states = [layer.weight_state for layer in model.modules() if isinstance(layer, Float8Linear)]
    hold, aside, losses = Hold(), SumsAside(model), []
    try:
        for state in states if len(batches) > 1 else ():
            state.set_hold(hold)
        for index, batch in enumerate(batches):
            hold.is_ending = index == len(batches) - 1
            if hold.is_ending:
                # Now, as the last backward pass may be the one that sums the gradients across ranks.
                aside.put_back()
            elif index and index % _MOST_SUMMED_IN_16_BITS == 0:
                aside.take()
            loss = loss_fn(batch)
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
            loss = loss / len(batches) if shares is None else loss * shares[index]
            if is_empty[index]:
                loss = as_zero(loss)
            loss.backward()
            losses.append(loss.detach())
    finally:
        aside.put_back()
        for state in states:
            state.set_hold(None)
    total = torch.stack(losses).sum(0)
    return total if shares is None else mean_over_ranks(model, total)
