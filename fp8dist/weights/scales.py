"""Casts weight shards with scales that every rank knows, so that only their bytes need gathering."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch.internals import ShardedParameter, bookkeeping, fsdp_has_run, in_backward, version_of
from ..cast import definition
from ..cast.hardware import used_on_this_stream
from ..cast.operands import Target, grid_shape, rounded
from ..cast.quantize import quantize, tile_amax
from ..layers.linear import Float8Linear
from ..recipe import E4M3, ROW, WHOLE, Tile
from ..scaling.history import AmaxHistory, roll
from ..tensor import Float8Tensor
from .shard import local_shard

# Small shards are copied into one matrix of up to this size, which takes a GPU less time than a launch
# for each would. Larger ones are read where they lie.
_MOST_BYTES_JOINED = 1 << 24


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
            scale = definition.refine_scale(scale, self.tile, self.shape, self.shard_tile)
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
            groups = _grouped(gathers)
            parts = [(_amax_of_shards(group, shards, like.device), self.groups) for group, shards in groups]
            scales = (definition.scale_for(amax, E4M3) for amax in roll(histories, like.device, also=parts))
            for (group, _), stacked in zip(groups, scales, strict=True):
                for gather, scale in zip(
                    group, stacked.view(len(group), *group[0].grid).unbind(), strict=True
                ):
                    gather.scale, gather.is_fresh = scale, True


def _grouped(gathers: list[WeightGather]) -> list[tuple[list[WeightGather], list[Tensor]]]:
    """Weights that can be measured as one, with their shards. Every rank finds the same groups."""
    groups: dict[tuple, tuple[list[WeightGather], list[Tensor]]] = {}
    for gather in gathers:
        shard = local_shard(gather.sharded.parameter)
        kind = (
            gather.shape,
            gather.dim,
            gather.tile,
            gather.sharded.compute_dtype,
            shard.dtype,
            shard.device,
        )
        group, shards = groups.setdefault(kind, ([], []))
        group.append(gather)
        shards.append(shard)
    return list(groups.values())


def _amax_of_shards(group: list[WeightGather], shards: list[Tensor], device: torch.device) -> Tensor:
    """The amax of this rank's part of every tile of each weight, flat; zero where it has no part."""
    first, count = group[0], len(group)
    amax = torch.zeros(count, *first.grid, dtype=torch.float32, device=device)
    if shards[0].numel() == 0:
        return amax.flatten()

    # Shards are joined along an axis on which each line is measured apart, so that no tile spans two.
    tile = ROW if first.shard_tile == WHOLE else first.shard_tile
    axis, at_once = tile.index(1), max(_MOST_BYTES_JOINED // shards[0].nbytes, 1)
    found = [
        tile_amax(rounded(_joined(shards[at : at + at_once], axis), first.sharded.compute_dtype), tile)
        for at in range(0, count, at_once)
    ]
    lines = _joined(found, axis).unflatten(axis, (count, -1)).movedim(axis, 0)

    # From lines to the weight's tiles, of which the first and the last may be shared with other ranks.
    side, dim = first.tile[first.dim], 1 + first.dim
    if first.tile == WHOLE:
        lines = lines.amax(1, keepdim=True)
    elif side is not None and side > 1:
        lead = first.start % side
        ends = (lead, -(lead + lines.shape[dim]) % side)
        lines = (
            F.pad(lines, (0, 0, *ends) if first.dim == 0 else ends).unflatten(dim, (-1, side)).amax(dim + 1)
        )
    amax.narrow(dim, 0 if side is None else first.start // side, lines.shape[dim]).copy_(lines)
    return amax.flatten()


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def padded(shard: Tensor, shape: torch.Size) -> Tensor:
    return shard if shard.shape == shape else F.pad(shard, (0, 0, 0, shape[0] - shard.shape[0]))
