"""Casts weight shards with scales that every rank knows, so that only their bytes need gathering."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..hardware import used_on_this_stream
from ..history import AmaxHistory, roll
from ..linear import Float8Linear
from ..operands import Target, grid_shape, rounded
from ..quantize import quantize, tile_amax
from ..recipe import E4M3, Tile
from ..tensor import Float8Tensor
from ..torch_internals import ShardedParameter, bookkeeping, copy_each, fsdp_has_run, in_backward, version_of
from .shard import local_shard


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
        self.held_version = 0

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
        version = version_of(self.sharded.parameter)
        if self.held is not None and (version == self.held_version or in_backward()):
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
        cast = quantize(source, Target(E4M3, self.shard_tile, scale, may_saturate=False))
        if self.layer.probe is not None and not in_backward():
            self.layer.probe("weight", source, cast)
        # gloo refuses FP8 dtypes.
        result = padded(cast.data.view(torch.uint8), self.sharded.padded_shard_shape), self.scale
        if self.layer.holds_shard:
            self.held, self.held_version = result, version
        return result

    def unpack(
        self, scale: Tensor, gathered: Tensor, dtype: torch.dtype, out: Tensor | None
    ) -> Tensor | None:
        used_on_this_stream(scale)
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

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.groups = [] if group is None else [group]
        self.gathers: list[WeightGather] = []
        self.histories: list[AmaxHistory] = []
        # True in a forward pass whose end will be seen.
        self.is_in_pass = self.has_rolled = False

    def set_in_pass(self, is_in_pass: bool) -> None:
        self.is_in_pass, self.has_rolled = is_in_pass, False
        for gather in self.gathers:
            gather.is_fresh = False

    def refresh(self, unit: nn.Module, like: Tensor) -> None:
        # Later in a pass, casts on the compute stream are writing to the histories.
        gathers, histories = self.gathers, [] if self.has_rolled else self.histories
        self.has_rolled = self.is_in_pass
        if not self.is_in_pass:
            # Nothing would discard unused scales, so compute only those about to be used.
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


def padded(shard: Tensor, shape: torch.Size) -> Tensor:
    return shard if shard.shape == shape else F.pad(shard, (0, 0, 0, shape[0] - shard.shape[0]))
