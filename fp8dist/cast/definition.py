"""The definition of the cast, in plain PyTorch. The compiler sees this, and the kernels must equal it.

A compiler is shown no maximum, minimum or clamp of floats. It would propagate NaN through them, with an
instruction beside which Triton 3.8 can miscompile a transposed one-byte store.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.internals import is_being_traced
from ..recipe import BLOCK, E4M3, E5M2, ROW_BLOCK, WHOLE, Tile
from .operands import FOLD_GAIN, Quantized, Rounded, Source, Target, grid_shape

FP8_MAX = {E4M3: 448.0, E5M2: 57344.0}
FP32_MAX = torch.finfo(torch.float32).max
SMALLEST_SCALE = torch.finfo(torch.float32).tiny

EXPONENT_BITS = 0x7F800000
_MAGNITUDE_BITS = 0x7FFFFFFF
_SMALLEST_SCALE_BITS = 0x00800000
# Both formats end at 1.75 times a power of two. Adding this carries a larger mantissa into the exponent.
CARRY_PAST_MAX = 0x1FFFFF

_SCALE_NUMBERS = {dtype: (1.75 / limit, CARRY_PAST_MAX, EXPONENT_BITS) for dtype, limit in FP8_MAX.items()}
_SCALE_TENSORS = {
    dtype: [
        torch.tensor(n, dtype=torch.int32 if type(n) is int else torch.float32, device="cpu") for n in numbers
    ]
    for dtype, numbers in _SCALE_NUMBERS.items()
}

_E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(E4M3).float()
# Up to this many elements a table is quickest, as it takes the fewest calls.
_MOST_FOR_A_TABLE = 1 << 16


def values(source: Source) -> Tensor:
    """The matrix that `source` stands for, in fp32."""
    if isinstance(source, Tensor):
        return source if source.dtype == torch.float32 else source.float()
    if isinstance(source, Quantized):
        if source.tile == WHOLE and _suits_a_table(source.data):
            return _look_up(_finite(_E4M3_VALUES * source.scale[0]), source.data)
        return _finite(_times_tiles(_decode(source.data), source.scale, source.tile, in_place=True))
    if isinstance(source, Rounded):
        return source.data.to(source.dtype).float()
    return source.values()


def castable(source: Source) -> Tensor:
    """`values`, but a compiler gets a 16-bit matrix as it is: it may write out what several steps read."""
    if isinstance(source, Tensor) and source.itemsize == 2 and is_being_traced(source):
        return source
    return values(source)


def tile_amax(matrix: Tensor, tile: Tile) -> Tensor:
    """The largest magnitude in each tile. NaN counts as inf, which survives a MAX across ranks."""
    if matrix.numel() == 0:
        return matrix.new_zeros(grid_shape(matrix.shape, tile), dtype=torch.float32)
    # As integers, magnitudes keep their order, and NaN is above inf. Floats are quicker on a CPU.
    as_integers = is_being_traced(matrix)
    amax = matrix.float().view(torch.int32) & _MAGNITUDE_BITS if as_integers else matrix.abs()
    for dim in (1, 0):
        side = tile[dim]
        if side is None:
            amax = amax.amax(dim, keepdim=True)
        elif side > 1:
            amax = _split_into_tiles(amax, dim, side).amax(dim + 1)
    if as_integers:
        return amax.clamp_max(EXPONENT_BITS).view(torch.float32)
    return amax.nan_to_num(nan=math.inf, posinf=math.inf)


def scale_for(amax: Tensor, dtype: torch.dtype, power_of_two: bool = True) -> Tensor:
    """The smallest scale under which `amax` fits `dtype`; inf for inf, so that the result is not finite."""
    if not power_of_two:
        return normal_scale(amax * (1 / FP8_MAX[dtype]))
    # On small tensors, turning Python numbers into tensors would take longer than the arithmetic.
    constants = _SCALE_TENSORS if type(amax) is Tensor and amax.is_cpu else _SCALE_NUMBERS
    shrink, carry, exponent = constants[dtype]
    bits = (amax * shrink).view(torch.int32) + carry
    return (bits & exponent).clamp_min_(_SMALLEST_SCALE_BITS).view(torch.float32)


def normal_scale(scale: Tensor) -> Tensor:
    """`scale`, or the smallest scale if it is below that."""
    return scale.view(torch.int32).clamp_min(_SMALLEST_SCALE_BITS).view(torch.float32)


def saturate_(matrix: Tensor, limit: float) -> Tensor:
    """`matrix` within plus and minus `limit`, perhaps in place. NaN stays."""
    if is_being_traced(matrix):
        return torch.where(matrix > limit, limit, torch.where(matrix < -limit, -limit, matrix))
    return matrix.clamp_(-limit, limit)


def quantize(matrix: Tensor, target: Target) -> Quantized:
    """Casts a matrix that `castable` gave."""
    if target.observed is not None:
        # Only in eager mode: the history stays outside compiled graphs.
        torch.maximum(target.observed, tile_amax(matrix, WHOLE), out=target.observed)
    measured, is_traced = matrix, is_being_traced(matrix)
    if target.fold is not None:
        gain = target.fold * FOLD_GAIN
        matrix = matrix * gain
        # Inductor may write a product with two readers to memory, in fp32. So each gets its own.
        measured = measured.abs() * gain if is_traced else matrix
    scale = target.scale
    if scale is None:
        scale = scale_for(tile_amax(measured, target.tile), target.dtype, target.power_of_two)
    scaled = _times_tiles(matrix, scale.reciprocal(), target.tile)
    if target.scale is not None and target.may_saturate:
        # Saturating would hide an inf, so it becomes NaN.
        scaled = saturate_(scaled, FP8_MAX[target.dtype]).sub_(_zero_or_nan(matrix))
    data = scaled.to(target.dtype)
    if is_traced and data.is_contiguous():
        # Changes nothing, but has Inductor write the bytes once, and not once for each layer that reads them.
        data = data.as_strided(data.shape, data.stride())
    return Quantized(data, scale, target.tile)


def refine_scale(scale: Tensor, tile: Tile, shape: tuple[int, ...], finer: Tile) -> Tensor:
    """The same scales, repeated for each of the `finer` tiles that a tile contains."""
    grid = grid_shape(shape, finer)
    for dim, (side, finer_side) in enumerate(zip(tile, finer, strict=True)):
        if side is not None and finer_side is not None and side != finer_side:
            index, ratio = torch.arange(grid[dim], device=scale.device), side // finer_side
            # Given a division, Inductor's CPU code splits the loop there and leaves a last, shorter tile
            # unwritten. It does not see through a shift.
            scale = scale.index_select(
                dim, index >> (ratio.bit_length() - 1) if scale.is_cpu else index // ratio
            )
    return scale.expand(grid)


def _zero_or_nan(matrix: Tensor) -> Tensor:
    if type(matrix) is Tensor:
        return matrix - matrix
    # A compiler may fold x - x to zero.
    return torch.where(matrix.isfinite(), 0.0, math.nan)


def _split_into_tiles(matrix: Tensor, dim: int, side: int) -> Tensor:
    tiles = (matrix.shape[dim] + side - 1) // side
    missing = tiles * side - matrix.shape[dim]
    if isinstance(missing, torch.SymInt) or missing:
        matrix = F.pad(matrix, (0, missing) if dim == 1 else (0, 0, 0, missing))
    return matrix.unflatten(dim, (tiles, side))


def _times_tiles(matrix: Tensor, factors: Tensor, tile: Tile, in_place: bool = False) -> Tensor:
    if type(matrix) is Tensor and tile[1] == BLOCK and matrix.shape[1] % BLOCK == 0:
        # Spares eager mode a full-size copy of the factors.
        factors = refine_scale(factors, tile, matrix.shape, ROW_BLOCK)
        tiles = matrix.unflatten(1, (factors.shape[1], tile[1]))
        return (tiles.mul_(factors[:, :, None]) if in_place else tiles * factors[:, :, None]).flatten(1)
    if tile[0] not in (1, None) or tile[1] not in (1, None):
        finer = (None if tile[0] is None else 1, None if tile[1] is None else 1)
        factors = refine_scale(factors, tile, matrix.shape, finer)
    return matrix.mul_(factors) if in_place else matrix * factors


def _finite(scaled: Tensor) -> Tensor:
    """The largest floats round up to 2 ** 128. NaN stays."""
    return saturate_(scaled, FP32_MAX)


def _suits_a_table(data: Tensor) -> bool:
    return type(data) is Tensor and data.is_cpu and data.dtype == E4M3 and data.numel() <= _MOST_FOR_A_TABLE


def _look_up(table: Tensor, data: Tensor) -> Tensor:
    # Dense, in the order that the bytes have in memory.
    codes = data.view(torch.uint8).int()
    return table.index_select(0, codes.as_strided((codes.numel(),), (1,))).as_strided(
        codes.shape, codes.stride()
    )


def _decode(data: Tensor) -> Tensor:
    """FP8 to fp32. On a CPU, `.float()` is five to ten times slower than a table or than moving bits."""
    if _suits_a_table(data):
        return _look_up(_E4M3_VALUES, data)
    if type(data) is not Tensor or not data.is_cpu or data.numel() == 0:
        return data.float()
    bits = data.view(torch.int8).to(torch.int16)
    if data.dtype == E5M2:
        return bits.mul_(256).view(torch.float16).float()
    # Only NaN has all seven low bits set, and fp16 would read it as a number.
    if (data.view(torch.uint8) & 0x7F).amax() == 0x7F:
        return data.float()
    # Widening copied the sign into the fifth exponent bit; the exponent's bias differs by 8.
    return bits.mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
