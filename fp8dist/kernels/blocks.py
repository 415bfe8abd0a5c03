"""Device functions that the kernels share. A tile side of 0 spans its axis."""

import triton
import triton.language as tl

from ..recipe import Tile

INF_BITS = tl.constexpr(0x7F800000)


def tile_sides(tile: Tile) -> tuple[int, int]:
    return tile[0] or 0, tile[1] or 0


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
        indices, count = first // SIDE + tl.zeros([1], tl.int32), tl.cdiv(size, SIDE)
    else:
        indices, count = first // SIDE + tl.arange(0, BLOCK // SIDE), tl.cdiv(size, SIDE)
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
def load_block(
    data,
    scale,
    row_stride,
    row,
    column,
    rows,
    columns,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """A block in fp32, zero outside the matrix. With a `scale`, `data` is FP8."""
    down, across = row + tl.arange(0, BLOCK_ROWS), column + tl.arange(0, BLOCK_COLUMNS)
    offsets, inside = element_offsets(down[:, None], across[None, :], row_stride, columns, rows)
    values = tl.load(data + offsets, inside, other=0.0).to(tl.float32)
    if scale is not None:
        scales = load_tiles(scale, values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
        bits = times_tiles(values, scales).to(tl.int32, bitcast=True)
        # The largest floats round up to 2 ** 128: step back from inf.
        bits -= ((bits & 0x7FFFFFFF) == INF_BITS).to(tl.int32)
        values = tl.where(inside, bits.to(tl.float32, bitcast=True), 0.0)
    return values


@triton.jit
def store_block(data, values, row_stride, row, column, rows, columns):
    down, across = row + tl.arange(0, values.shape[0]), column + tl.arange(0, values.shape[1])
    offsets, inside = element_offsets(down[:, None], across[None, :], row_stride, columns, rows)
    tl.store(data + offsets, values.to(data.dtype.element_ty), inside)


@triton.jit
def split_gate_and_up(pairs):
    return tl.split(tl.reshape(pairs, [pairs.shape[0], pairs.shape[1] // 2, 2]))


@triton.jit
def inverse_rms(values, columns, eps):
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / columns + eps)
