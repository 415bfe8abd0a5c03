"""Arithmetic on a matrix's tiles, in plain PyTorch.

A compiler is shown no maximum, minimum or clamp of floats. It would propagate NaN through them, with an
instruction beside which Triton 3.8 can miscompile a transposed one-byte store.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.internals import has_unknown_size, is_being_traced
from ..recipe import BLOCK, ROW_BLOCK, Tile
from .operands import grid_shape

EXPONENT_BITS = 0x7F800000
_MAGNITUDE_BITS = 0x7FFFFFFF


def tile_amax(matrix: Tensor, tile: Tile) -> Tensor:
    """The largest magnitude in each tile. NaN counts as inf, which survives a MAX across ranks."""
    # As integers, magnitudes keep their order, and NaN is above inf. Floats are quicker on a CPU.
    as_integers = is_being_traced(matrix)
    if as_integers and has_unknown_size(matrix):
        # It may be empty, and a maximum needs something to look at.
        matrix = F.pad(matrix, (0, int(tile[1] is None), 0, int(tile[0] is None)))
    elif matrix.numel() == 0:
        return matrix.new_zeros(grid_shape(matrix.shape, tile), dtype=torch.float32)
    amax = matrix.float().view(torch.int32) & _MAGNITUDE_BITS if as_integers else matrix.abs()
    for dim in (1, 0):
        side = tile[dim]
        if side is None:
            amax = amax.amax(dim, keepdim=True)
        elif side > 1:
            amax = in_tiles(amax, dim, side).amax(dim + 1)
    if as_integers:
        return amax.clamp_max(EXPONENT_BITS).view(torch.float32)
    return amax.nan_to_num(nan=math.inf, posinf=math.inf)


def in_tiles(tensor: Tensor, dim: int, side: int, lead: int = 0) -> Tensor:
    """`dim` split into tiles and their `side`, after `lead` zeros and with zeros to fill the last."""
    tiles = (lead + tensor.shape[dim] + side - 1) // side
    missing = tiles * side - lead - tensor.shape[dim]
    if isinstance(missing, torch.SymInt) or missing or lead:
        tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (lead, missing))
    return tensor.unflatten(dim, (tiles, side))


def refine_scale(scale: Tensor, tile: Tile, shape: tuple[int, ...], finer: Tile) -> Tensor:
    """The same scales, repeated for each of the `finer` tiles that a tile contains."""
    grid = grid_shape(shape, finer)
    for dim, (side, finer_side) in enumerate(zip(tile, finer, strict=True)):
        if side is not None and finer_side is not None and side != finer_side:
            index, ratio = torch.arange(grid[dim], device=scale.device), side // finer_side
            # Given a division, Inductor's CPU code splits the loop there and leaves a last, shorter tile
            # unwritten. It does not see through a shift.
            index = index >> (ratio.bit_length() - 1) if scale.is_cpu else index // ratio
            scale = scale.index_select(dim, index)
    return scale.expand(grid)


def times_tiles(matrix: Tensor, factors: Tensor, tile: Tile, in_place: bool = False) -> Tensor:
    if type(matrix) is Tensor and tile[1] == BLOCK and matrix.shape[1] % BLOCK == 0:
        # Spares eager mode a full-size copy of the factors.
        factors = refine_scale(factors, tile, matrix.shape, ROW_BLOCK)
        tiles = matrix.unflatten(1, (factors.shape[1], tile[1]))
        return (tiles.mul_(factors[:, :, None]) if in_place else tiles * factors[:, :, None]).flatten(1)
    if tile[0] not in (1, None) or tile[1] not in (1, None):
        finer = (None if tile[0] is None else 1, None if tile[1] is None else 1)
        factors = refine_scale(factors, tile, matrix.shape, finer)
    return matrix.mul_(factors) if in_place else matrix * factors


def saturate_(matrix: Tensor, limit: float) -> Tensor:
    """`matrix` within plus and minus `limit`, perhaps in place. NaN stays."""
    if is_being_traced(matrix):
        return torch.where(matrix > limit, limit, torch.where(matrix < -limit, -limit, matrix))
    return matrix.clamp_(-limit, limit)


def zero_or_nan(matrix: Tensor) -> Tensor:
    # A compiler may fold x - x to zero.
    return matrix - matrix if type(matrix) is Tensor else torch.where(matrix.isfinite(), 0.0, math.nan)
