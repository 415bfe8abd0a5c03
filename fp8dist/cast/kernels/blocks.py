"""Device functions that the kernels share. A tile side of 0 spans its axis."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...recipe import ROW, Tile
from ..operands import Matrix, Quantized, Unscaled, as_matrix, stored
from .launch import with_unit_column_stride

INF_BITS = tl.constexpr(0x7F800000)


def tile_sides(tile: Tile) -> tuple[int, int]:
    return tile[0] or 0, tile[1] or 0


class Stored(NamedTuple):
    """A matrix in memory, as a kernel's argument."""

    data: Tensor | None
    stride: int
    scale: Tensor | None
    column_scale: Tensor | None
    TILE_ROWS: Any
    TILE_COLUMNS: Any


def as_argument(matrix: Matrix | None) -> Stored:
    if matrix is None:
        return Stored(None, 0, None, None, tl.constexpr(0), tl.constexpr(0))
    data, scale, column_scale, tile = with_unit_column_stride(as_matrix(stored(matrix))), None, None, ROW
    if isinstance(matrix, Quantized):
        scale, tile = matrix.scale.contiguous(), matrix.tile
    elif isinstance(matrix, Unscaled):
        scale, column_scale = matrix.row_scale, matrix.column_scale
    return Stored(data, data.stride(0), scale, column_scale, *map(tl.constexpr, tile_sides(tile)))


@triton.jit
def block_origin(columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """The first row and column of this program's block."""
    across = tl.cdiv(columns, BLOCK_COLUMNS)
    return (tl.program_id(0) // across) * BLOCK_ROWS, (tl.program_id(0) % across) * BLOCK_COLUMNS


@triton.jit
def element_offsets(row, column, row_stride, columns, rows):
    """Offsets and mask for a column of row indices and a row of column indices."""
    return row.to(tl.int64) * row_stride + column, (row < rows) & (column < columns)


@triton.jit
def tile_indices(first, size, BLOCK: tl.constexpr, SIDE: tl.constexpr):
    """Along one axis: the tiles that a block touches, and how many tiles there are."""
    if SIDE == 0:
        indices, count = tl.zeros([1], tl.int32), 1
    elif SIDE == 1:
        # Without the division, the compiler knows the alignment and loads scales as vectors.
        indices, count = first + tl.arange(0, BLOCK), size
    elif SIDE >= BLOCK:
        indices, count = tl.zeros([1], tl.int32) + first // SIDE, tl.cdiv(size, SIDE)
    else:
        indices, count = tl.arange(0, BLOCK // SIDE) + first // SIDE, tl.cdiv(size, SIDE)
    return indices, count


@triton.jit
def tile_offsets(values, row, column, rows, columns, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr):
    """Where the scales of the block `values` lie in a contiguous grid, and their mask."""
    down, grid_rows = tile_indices(row, rows, values.shape[0], TILE_ROWS)
    across, grid_columns = tile_indices(column, columns, values.shape[1], TILE_COLUMNS)
    return element_offsets(down[:, None], across[None, :], grid_columns, grid_columns, grid_rows)


@triton.jit
def load_tiles(grid, values, row, column, rows, columns, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr):
    """The entries of `grid` for the tiles of the block `values`; zero outside the matrix."""
    if TILE_ROWS == 0 and TILE_COLUMNS == 0:
        entries = tl.load(grid) + tl.zeros([1, 1], grid.dtype.element_ty)
    elif TILE_ROWS == 1 and TILE_COLUMNS == 0:
        # In one dimension first, or the compiler loads entry by entry.
        down = row + tl.arange(0, values.shape[0])
        entries = tl.load(grid + down, down < rows, other=0)[:, None]
    elif TILE_ROWS == 0 and TILE_COLUMNS == 1:
        across = column + tl.arange(0, values.shape[1])
        entries = tl.load(grid + across, across < columns, other=0)[None, :]
    else:
        tiles, inside = tile_offsets(values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
        entries = tl.load(grid + tiles, inside, other=0)
    return entries


@triton.jit
def times_tiles(values, factors):
    """Multiplies a block by one factor for each of its tiles."""
    if factors.shape[1] == 1 or factors.shape[1] == values.shape[1]:
        product = values * factors
    else:
        tiles = tl.reshape(values, [values.shape[0], factors.shape[1], values.shape[1] // factors.shape[1]])
        product = tl.reshape(tiles * factors[:, :, None], values.shape)
    return product


@triton.jit
def load_columns(matrix, down, across, rows, columns):
    """Any columns of a matrix with no tiles of scales, in fp32; zero outside the matrix."""
    offsets, inside = element_offsets(down[:, None], across[None, :], matrix.stride, columns, rows)
    values = tl.load(matrix.data + offsets, inside, other=0.0).to(tl.float32)
    if matrix.scale is not None and matrix.data.dtype.element_ty.primitive_bitwidth > 8:
        scales = tl.load(matrix.scale + down, down < rows, other=0.0)[:, None]
        if matrix.column_scale is not None:
            scales *= tl.load(matrix.column_scale + across, across < columns, other=0.0)[None, :]
        values *= scales
    return values


@triton.jit
def load_block(matrix, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """A block in fp32. Outside the matrix it is zero, unless its tile's scale is not finite."""
    down, across = row + tl.arange(0, BLOCK_ROWS), column + tl.arange(0, BLOCK_COLUMNS)
    values = load_columns(matrix, down, across, rows, columns)
    if matrix.data.dtype.element_ty.primitive_bitwidth == 8:
        scales = load_tiles(
            matrix.scale, values, row, column, rows, columns, matrix.TILE_ROWS, matrix.TILE_COLUMNS
        )
        values = times_tiles(values, scales)
    return values


@triton.jit
def store_block(data, values, row_stride, row, column, rows, columns):
    down, across = row + tl.arange(0, values.shape[0]), column + tl.arange(0, values.shape[1])
    offsets, inside = element_offsets(down[:, None], across[None, :], row_stride, columns, rows)
    tl.store(data + offsets, values.to(data.dtype.element_ty), inside)
