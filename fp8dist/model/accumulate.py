"""Gradient accumulation that gives the whole batch's gradient, however many micro-batches it comes in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .._torch import fsdp
from .._torch.dtensors import local_tensor
from ..layers.linear import Float8Linear
from ..ops.loss.chunks import IGNORE_INDEX
from ..tensor import Float8Tensor
from ..weights.state import Hold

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
    weights = _counted_targets(model, batches) if weights is None else weights
    shares = None if weights is None else _shares(model, weights, len(batches))
    is_empty = [False] * len(batches) if shares is None else (shares == 0).tolist()
    states = [layer.weight_state for layer in model.modules() if isinstance(layer, Float8Linear)]
    hold, aside, losses = Hold(), _SumsAside(model), []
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
                loss = _as_zero(loss)
            loss.backward()
            losses.append(loss.detach())
    finally:
        aside.put_back()
        for state in states:
            state.set_hold(None)
    total = torch.stack(losses).sum(0)
    return total if shares is None else _mean_over_ranks(model, total)


def _as_zero(loss: Tensor) -> Tensor:
    """The mean of no targets is NaN, and so may its gradient be. Other ranks still need its backward pass."""

    def without_nan(grads: Any, _: Any) -> Any:
        return tuple(
            g if g is None or isinstance(local_tensor(g), Float8Tensor) else g.nan_to_num(0, 0, 0)
            for g in grads
        )

    nodes: Any = {loss.grad_fn}
    seen: set[Any] = {None}
    while nodes := nodes - seen:
        seen |= nodes
        for node in nodes:
            if node.next_functions:  # A leaf's node outlives this pass.
                node.register_hook(without_nan)
        nodes = {following for node in nodes for following, _ in node.next_functions}
    return loss.nan_to_num(0, 0, 0)


def _counted_targets(model: nn.Module, batches: list[Any]) -> list[Tensor] | None:
    counts = []
    for batch in batches:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if (
            not isinstance(labels, Tensor)
            or labels.is_floating_point()
            or batch.get("num_items_in_batch") is not None
        ):
            return None
        if batch.get("shift_labels") is not None:
            labels = batch["shift_labels"]
        elif labels.dim() > 1 and _shifts_labels(model):
            labels = labels[..., 1:]
        counts.append((labels != IGNORE_INDEX).sum())
    return counts


def _shifts_labels(model: nn.Module) -> bool:
    """A causal model of transformers has no logit for a row's first label."""
    own: Any = next((each for each in model.modules() if hasattr(type(each), "can_generate")), None)
    if own is None or not own.can_generate():
        return False
    # BART and its kin take labels that are shifted already, even as decoders alone.
    return not (own.config.is_encoder_decoder or hasattr(own.config, "decoder_layers"))


def _shares(model: nn.Module, weights: Any, count: int) -> Tensor:
    """Of the whole batch, times the number of ranks, whose gradients FSDP and DDP average."""
    own = [torch.as_tensor(each, dtype=torch.float64) for each in weights]
    if len(own) != count or any(each.dim() or (each.is_cpu and not 0 <= each < torch.inf) for each in own):
        raise ValueError(f"weights must be {count} numbers of at least 0, one a micro-batch, got {weights}")
    stacked = torch.stack(own)
    return (stacked / _mean_over_ranks(model, stacked.sum())).nan_to_num(0).float()


def _mean_over_ranks(model: nn.Module, value: Tensor) -> Tensor:
    groups: list[Any]
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            groups, device = [module.process_group], module.device_type
        elif isinstance(module, FSDPModule) and (own := fsdp.sharded_parameters(module)):
            groups, device = (
                [own[0].shard_group, own[0].replica_group],
                own[0].parameter.device_mesh.device_type,
            )
        else:
            continue
        mean = (value.full_tensor() if hasattr(value, "full_tensor") else value).to(device, copy=True)
        for group in filter(None, groups):
            dist.all_reduce(mean.div_(group.size()), group=group)
        return mean.to(value.device)
    return value


class _SumsAside:
    """Moves 16-bit gradients into fp32 sums, from wherever backward adds them up."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.sums = model, dict[tuple[Any, str], tuple[Tensor, torch.dtype]]()

    def _places(self) -> list[Any]:
        places: list[Any] = [(parameter, "grad") for parameter in self.model.parameters()]
        for unit in self.model.modules():
            for sharded in fsdp.sharded_parameters(unit) if isinstance(unit, FSDPModule) else ():
                places += [(sharded.parameter, "grad"), *sharded.pending_gradients()]
        return list(dict.fromkeys(places))

    def take(self) -> None:
        for place in self._places():
            if (grad := getattr(*place)) is not None and grad.itemsize == 2 and not grad.is_sparse:
                self.sums[place] = (
                    self.sums[place][0].add_(grad) if place in self.sums else grad.float(),
                    grad.dtype,
                )
                grad.zero_()

    def put_back(self) -> None:
        if self.sums:
            self._places()  # For its wait.
        while self.sums:
            place, (total, dtype) = self.sums.popitem()
            if (grad := getattr(*place)) is None:
                setattr(*place, total.to(dtype))
            else:
                grad.copy_(total.add_(grad))
