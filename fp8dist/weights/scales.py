"""Where a shard lies in its weight, a stack of matrices: from shards to the stack's scales, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.fsdp import ShardedParameter
from ..cast.operands import as_matrix, grid_shape, rounded
from ..cast.quantize import tile_amax
from ..cast.tiles import in_tiles
from ..recipe import ROW, WHOLE, Tile

# Small shards are copied into one matrix of up to this size, which takes a GPU less time than a launch
# for each would. Larger ones are read where they lie.
_MOST_BYTES_JOINED = 1 << 24


class Place(NamedTuple):
    """Shapes are (matrices, rows, columns). Each matrix has tiles of its own."""

    shape: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]
    tile: Tile

    @classmethod
    def of(cls, sharded: ShardedParameter, tile: Tile) -> "Place":
        shape, start = (1, *sharded.gathered_shape)[-3:], [0, 0, 0]
        dim, size = sharded.shard_dim - len(sharded.gathered_shape), list(shape)
        rank, length = (
            sharded.shard_group.rank() if sharded.shard_group else 0,
            sharded.padded_shard_shape[dim],
        )
        start[dim] = min(rank * length, shape[dim])
        size[dim] = min(length, shape[dim] - start[dim])
        return cls(shape, tuple(start), tuple(size), tile)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.shape[0], *grid_shape(self.shape[1:], self.tile)

    @property
    def line(self) -> Tile:
        """A part of a row that lies within one tile, wherever the shard begins and ends."""
        side, columns = self.tile[1], self.size[2]
        return 1, 1 if side and columns != self.shape[2] and columns % side else side

    def amax(self, shards: list[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """For each of `shards`, which all lie here, its amax in every tile of the stack; zero outside it."""
        amax = own = torch.zeros(len(shards), *self.grid, dtype=torch.float32, device=device)
        if 0 in self.size:
            return amax
        at_once = max(_MOST_BYTES_JOINED // shards[0].nbytes, 1)
        joined = (_joined(shards[at : at + at_once]) for at in range(0, len(shards), at_once))
        lines = _joined([tile_amax(rounded(as_matrix(each), dtype), self.line) for each in joined])
        lines = lines.view(len(shards), *self.size[:2], -1)
        for dim, side, step, start in zip(
            (1, 2, 3), (1, *self.tile), (1, *self.line), self.start, strict=True
        ):
            if side != step:
                lines = (
                    lines.amax(dim, keepdim=True)
                    if side is None
                    else in_tiles(lines, dim, side, start % side).amax(dim + 1)
                )
            own = own.narrow(dim, start // side if side else 0, lines.shape[dim])
        own.copy_(lines)
        return amax

    def own_scales(self, scales: Tensor) -> tuple[Tensor, Tile]:
        """Of the stack's `scales`, the shard's, for the matrix of all its rows."""
        if self.shape[0] == 1 and (self.tile == WHOLE or self.size == self.shape):
            return scales[0], self.tile
        if self.shape[0] == 1 and self.tile == ROW:
            return scales[0, self.start[1] : self.start[1] + self.size[1]], ROW
        for dim, side, step in zip((0, 1, 2), (1, *self.tile), (1, *self.line), strict=True):
            start, size = self.start[dim], self.size[dim]
            if side is not None and side != step:
                scales = scales.index_select(
                    dim, torch.arange(start, start + size, device=scales.device) // side
                )
            elif side is not None and size != self.shape[dim]:
                scales = scales.narrow(dim, start // side, math.ceil(size / side))
        return scales.expand(*self.size[:2], -1).flatten(0, 1), self.line

    def gathered_scales(self, scales: Tensor) -> tuple[Tensor, Tile]:
        return self._replace(start=(0, 0, 0), size=self.shape).own_scales(scales)


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
