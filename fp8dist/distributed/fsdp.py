"""The FP8 all-gather: scales for all weights in one all-reduce, then one byte a weight through FSDP.

Scales are never carried from one forward pass to the next, so no write to the weights needs to be
seen. The first gather of a pass computes them all; a gather uses its own up, and the end of the pass
discards the rest. Backward gathers reuse the forward's. Every rank decides this alike, from the order
of calls alone.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..history import AmaxHistory, roll
from ..linear import Float8Linear
from ..operands import Target, grid_shape, rounded
from ..quantize import quantize, tile_amax
from ..recipe import E4M3, Tile
from ..tensor import Float8Tensor
from ..torch_internals import (
    ShardedParameter,
    bookkeeping,
    copy_each,
    fsdp_forward_is_running,
    fsdp_has_run,
    fsdp_unit_of,
    fsdp_units_under_same_root,
    in_backward,
    sharded_parameters,
)
from .shard import is_marked, local_shard, unmark

# Turns the gathered buffer into the weight, given the compute dtype and any earlier weight to update.
Unpack = Callable[[Tensor, torch.dtype, Tensor | None], Tensor | None]


def bytes_to_gather(module: nn.Module, shard: Tensor) -> tuple[tuple[Tensor], Unpack | None]:
    """What this rank sends for the weight of `module`, padded as FSDP wants it."""
    if not isinstance(module, Float8Linear) or module.gather is None or module.gather.is_provisional:
        unit = fsdp_unit_of(module)
        assert unit is not None
        own = next(p for p in sharded_parameters(unit) if module is p.owners[0] and is_marked(p.parameter))
        _plan_gathers(unit)
        if not is_marked(own.parameter):
            return (_padded(shard.to(own.compute_dtype), own.padded_shard_shape),), None
    gather: WeightGather = module.gather  # type: ignore[assignment]
    data, scale = gather.cast(shard)
    return (data,), partial(gather.unpack, scale)


class WeightGather:
    """One weight's place in its batch of scales."""

    def __init__(self, layer: Float8Linear, sharded: ShardedParameter, unit: nn.Module, batch: "ScaleBatch"):
        self.layer, self.sharded, self.unit, self.batch = layer, sharded, unit, batch
        self.tile, self.shape, self.dim = layer.recipe.weight.tile, sharded.gathered_shape, sharded.shard_dim
        self.grid = grid_shape(self.shape, self.tile)
        rank = 0 if sharded.shard_group is None else sharded.shard_group.rank()
        self.start = min(rank * sharded.padded_shard_shape[self.dim], self.shape[self.dim])
        # A shard may begin or end inside a block, so along its axis it is handled line by line.
        side = None if self.tile[self.dim] is None else 1
        self.shard_tile: Tile = (side, self.tile[1]) if self.dim == 0 else (self.tile[0], side)
        self.is_provisional = not fsdp_has_run(unit)
        self.scale: Tensor | None = None
        self.is_fresh = False
        self.held: tuple[Tensor, Tensor] | None = None

    def shard_amax(self) -> tuple[int, Tensor]:
        """The amax of this rank's part of each tile that it touches, and the first such tile's index."""
        shard = local_shard(self.sharded.parameter)
        amax = tile_amax(rounded(shard, self.sharded.compute_dtype), self.shard_tile)
        side = self.tile[self.dim]
        if side is None or side == 1 or shard.shape[self.dim] == 0:
            return (self.start if side == 1 else 0), amax
        lead = self.start % side
        amax = F.pad(amax, (0, 0, lead, 0) if self.dim == 0 else (lead, 0))
        return self.start // side, reference.tile_amax(amax, (side, 1) if self.dim == 0 else (1, side))

    def cast(self, shard: Tensor) -> tuple[Tensor, Tensor]:
        if self.held is not None:
            return self.held
        if self.scale is None or not (self.is_fresh or in_backward()):
            self.batch.refresh(self.unit, shard)
        assert self.scale is not None
        self.is_fresh = False
        scale = self.scale
        if self.tile[self.dim] is not None:
            scale = reference.refine_scale(scale, self.tile, self.shape, self.shard_tile)
            scale = scale.narrow(self.dim, self.start, shard.shape[self.dim])
        source = rounded(shard, self.sharded.compute_dtype)
        cast = quantize(source, Target(E4M3, self.shard_tile, scale))
        if self.layer.probe is not None and not in_backward():
            self.layer.probe("weight", source, cast)
        # gloo refuses FP8 dtypes.
        result = _padded(cast.data.view(torch.uint8), self.sharded.padded_shard_shape), self.scale
        if self.layer.holds_shard:
            self.held = result
        return result

    def unpack(self, scale: Tensor, gathered: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor | None:
        if out is None:
            with bookkeeping(gathered):
                scale = scale.clone()
            data = gathered.view(-1)[: self.shape.numel()].view(self.shape).view(E4M3)
            return Float8Tensor(data, scale, self.tile, dtype)
        # Through .data, as FSDP does with the bytes: backward must not take this for a changed weight.
        local_shard(out).scale.data.copy_(scale)  # type: ignore[attr-defined]
        return None


class ScaleBatch:
    """The weights under one FSDP root that are sharded over one process group."""

    def __init__(self, group: torch.distributed.ProcessGroup | None) -> None:
        self.groups = [] if group is None else [group]
        self.gathers: list[WeightGather] = []
        self.histories: list[AmaxHistory] = []

    def refresh(self, unit: nn.Module, like: Tensor) -> None:
        gathers, histories = self.gathers, self.histories
        if not fsdp_forward_is_running(unit):
            # A manual unshard. No end of a pass will discard scales, so compute only those about to be used.
            gathers = [gather for gather in gathers if gather.unit is unit]
            histories = [] if in_backward() else histories
        with bookkeeping(like):
            sizes = [math.prod(gather.grid) for gather in gathers]
            amax = like.new_zeros(sum(sizes), dtype=torch.float32)
            places, found = [], []
            for gather, grid in zip(gathers, amax.split(sizes), strict=True):
                first, shard_amax = gather.shard_amax()
                places.append(grid.view(gather.grid).narrow(gather.dim, first, shard_amax.shape[gather.dim]))
                found.append(shard_amax.to(like.device))
            copy_each(places, found)
            (amax,) = roll(histories, like.device, also=[(amax, self.groups)])
            for gather, scale in zip(gathers, reference.scale_for(amax, E4M3).split(sizes), strict=True):
                gather.scale, gather.is_fresh = scale.view(gather.grid), True


def _plan_gathers(unit: nn.Module) -> None:
    units = fsdp_units_under_same_root(unit)
    batches: dict[Any, ScaleBatch] = {}
    planned = set()
    for member in units:
        for sharded in sharded_parameters(member):
            layers = [m for m in sharded.owners if isinstance(m, Float8Linear)]
            if not layers or sharded.parameter.dim() != 2 or sharded in planned:
                continue
            planned.add(sharded)
            batch = batches.setdefault(sharded.shard_group, ScaleBatch(sharded.shard_group))
            _plan_gather(sharded, layers, member, batch)
    for batch in batches.values():
        for history in batch.histories:
            history.is_rolled_by_fsdp = bool(batch.gathers)
    if not fsdp_has_run(unit):
        return
    gathers = [gather for batch in batches.values() for gather in batch.gathers]

    @torch.compiler.disable
    def discard_scales_after_the_pass(module: nn.Module, args: Any, output: Any) -> None:
        if not fsdp_forward_is_running(module):
            for gather in gathers:
                gather.is_fresh = False

    for member in units:
        member.register_forward_hook(discard_scales_after_the_pass)


def _plan_gather(
    sharded: ShardedParameter, layers: list[Float8Linear], unit: nn.Module, batch: ScaleBatch
) -> None:
    batch.histories += [layer.history for layer in layers if layer.history is not None]
    if len(layers) < len(sharded.owners) or len({layer.recipe.weight for layer in layers}) > 1:
        # Tied to an embedding, or to a layer that casts it differently: all of them get the true values.
        for layer in layers:
            layer.gathers_in_fp8 = False
        unmark(sharded.parameter)
        return
    if sharded.reshards_to_fewer_ranks:
        raise NotImplementedError(
            f"{sharded.name}: FSDP cannot gather in FP8 with an integer reshard_after_forward. "
            "Pass True or False, or use HSDP to keep gathers within a node."
        )
    earlier = layers[0].gather
    gather = WeightGather(layers[0], sharded, unit, batch)
    # A unit that was unsharded by hand before the first pass still needs its scale for backward.
    gather.scale = earlier and earlier.scale
    batch.gathers.append(gather)
    for layer in layers:
        layer.gather = gather


def _padded(shard: Tensor, shape: torch.Size) -> Tensor:
    return shard if shard.shape == shape else F.pad(shard, (0, 0, 0, shape[0] - shard.shape[0]))
