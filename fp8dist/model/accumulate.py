"""Gradient accumulation that casts each weight once for all the micro-batches."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..cast.operands import rounded
from ..layers.linear import Float8Linear
from ..layers.products import compute_dtype
from ..tensor import Float8Tensor
from ..weights.shard import is_marked, local_shard
from .conversion import float8_layers

Batch = TypeVar("Batch")


def accumulate_gradients(
    model: nn.Module, micro_batches: Sequence[Batch], loss_fn: Callable[[Batch], Tensor]
) -> Tensor:
    """Runs `loss_fn` and backward for each micro-batch, for the gradients of the mean loss, which it returns.

    The casts last only as long as this call, in which none of the caller's code runs between passes.
    """
    batches = list(micro_batches)
    if not batches:
        raise ValueError("accumulate_gradients needs at least one micro-batch")
    layers = list(float8_layers(model).values()) if len(batches) > 1 else []

    def release(*_: Any) -> None:
        for layer in layers:
            layer.held_weight, layer.holds_shard = None, False
            if layer.gather is not None:
                layer.gather.held = None

    # An optimizer may step from inside backward, and a hook may write to a weight.
    on_step = register_optimizer_step_post_hook(release)
    try:
        for layer in layers:
            _hold(layer)
        losses = []
        for batch in batches:
            loss = loss_fn(batch) / len(batches)
            loss.backward()
            losses.append(loss.detach())
            for layer in layers:
                layer.drop_held_weight_if_stale()
        return sum(losses[1:], losses[0])
    finally:
        on_step.remove()
        release()


def _hold(layer: Float8Linear) -> None:
    weight = layer.weight
    if layer.gather is not None or is_marked(weight):
        layer.holds_shard = True
    elif layer.gathers_in_fp8 and isinstance(weight, nn.Parameter) and not isinstance(weight, Float8Tensor):
        with torch.no_grad():
            local, dtype = local_shard(weight), compute_dtype(weight.dtype, weight.device)
            cast = layer.caster().weight(rounded(local, dtype))
            layer.hold_weight(Float8Tensor.from_matrix(cast, local.shape, dtype))
