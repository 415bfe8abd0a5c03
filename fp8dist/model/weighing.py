"""How much of the whole batch, on all ranks, each micro-batch is."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .._torch import fsdp
from .._torch.dtensors import local_tensor
from ..ops.loss.chunks import IGNORE_INDEX
from ..tensor import Float8Tensor


def as_zero(loss: Tensor) -> Tensor:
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


def counted_targets(model: nn.Module, batches: list[Any]) -> list[Tensor] | None:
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


def shares_of(model: nn.Module, weights: Any, count: int) -> Tensor:
    """Of the whole batch, times the number of ranks, whose gradients FSDP and DDP average."""
    own = [torch.as_tensor(each, dtype=torch.float64) for each in weights]
    if len(own) != count or any(each.dim() or (each.is_cpu and not 0 <= each < torch.inf) for each in own):
        raise ValueError(f"weights must be {count} numbers of at least 0, one a micro-batch, got {weights}")
    stacked = torch.stack(own)
    return (stacked / mean_over_ranks(model, stacked.sum())).nan_to_num(0).float()


def mean_over_ranks(model: nn.Module, value: Tensor) -> Tensor:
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
