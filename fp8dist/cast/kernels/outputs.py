"""What a kernel does with a block of values: measure its tiles, scale them, and write FP8.

A transposed output is described as the source sees it. Only its finished bytes are transposed.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._torch.internals import has_unknown_size
from ...recipe import Tile
from .. import definition
from ..operands import FOLD_GAIN, Quantized, Target, grid_shape
from .blocks import INF_BITS, load_tiles, store_block, tile_offsets, tile_sides, times_tiles

_FOLD_GAIN = tl.constexpr(FOLD_GAIN)
_SMALLEST_SCALE = tl.constexpr(definition.SMALLEST_SCALE)
_CARRY_PAST_MAX = tl.constexpr(definition.CARRY_PAST_MAX)


class Output(NamedTuple):
    """With no `data`, a kernel only raises any `amax`. With no `scale`, it writes the values as they are."""

    data: Tensor | None
    stride: int
    scale: Tensor | None
    amax: Tensor | None
    fold: Tensor | None
    TILE_ROWS: Any
    TILE_COLUMNS: Any
    IS_FLIPPED: Any
    SCALE_IS_GIVEN: Any
    MAY_SATURATE: Any
    POWER_OF_TWO: Any

    @property
    def written(self) -> list[Tensor | None]:
        return [self.amax] if self.data is None else [self.data, self.new_scale]

    @property
    def new_scale(self) -> Tensor | None:
        return None if self.SCALE_IS_GIVEN.value else self.scale


# Triton cannot compare a tuple with None, so an output that is not wanted is one with nothing in it.
NO_OUTPUT = Output(None, 0, None, None, None, *[tl.constexpr(0)] * 6)


def tile_in_source(target: Target, is_flipped: bool) -> Tile:
    return (target.tile[1], target.tile[0]) if is_flipped else target.tile


def measuring(like: Tensor, shape: tuple[int, int], target: Target | None, is_flipped: bool) -> Output:
    if target is None:
        return NO_OUTPUT
    amax = like.new_zeros(grid_shape(shape, tile_in_source(target, is_flipped)), dtype=torch.int32)
    return _output(None, None, amax, target, is_flipped)


def casting(
    like: Tensor,
    shape: tuple[int, int],
    target: Target | None,
    is_flipped: bool,
    amax: Tensor | None = None,
    out: Tensor | None = None,
) -> Output:
    if target is None:
        return NO_OUTPUT
    data = like.new_empty(shape[::-1] if is_flipped else shape, dtype=target.dtype) if out is None else out
    if data.itemsize > 1:
        scale = None
    elif target.scale is not None:
        scale = (target.scale.t() if is_flipped else target.scale).contiguous()
    else:
        scale = like.new_empty(grid_shape(shape, tile_in_source(target, is_flipped)), dtype=torch.float32)
        if not has_unknown_size(data) and 0 in shape:
            # No program will run to write it.
            scale.fill_(definition.SMALLEST_SCALE)
    return _output(data, scale, amax, target, is_flipped)


def in_turn(straight: Output, flipped: Output) -> tuple[Output, Output]:
    """As `emit_in_turn` takes them: the second is one whose tiles span the rows, if either's do."""
    spans_rows = straight.amax is not None and straight.TILE_ROWS.value == 0
    return (flipped, straight) if spans_rows else (straight, flipped)


def result_of(target: Target, is_flipped: bool, data: Any, new_scale: Tensor | None) -> Quantized:
    if new_scale is None:
        return Quantized(data, target.scale, target.tile)  # type: ignore[arg-type]
    return Quantized(data, new_scale.t() if is_flipped else new_scale, target.tile)


def _output(
    data: Tensor | None, scale: Tensor | None, amax: Tensor | None, target: Target, is_flipped: bool
) -> Output:
    is_given = target.scale is not None
    constants = is_flipped, is_given, is_given and target.may_saturate, target.power_of_two
    return Output(
        data,
        0 if data is None else data.stride(0),
        scale,
        amax,
        None if target.fold is None else target.fold.contiguous(),
        *map(tl.constexpr, (*tile_sides(tile_in_source(target, is_flipped)), *constants)),
    )


@triton.jit
def magnitude_bits(values, gains):
    # As integers, magnitudes keep their order and NaN is above inf. That also avoids the NaN-propagating
    # maximum, which Triton 3.8 can miscompile beside a transposed one-byte store.
    magnitudes = tl.abs(values)
    if gains is not None:
        magnitudes *= gains
    return magnitudes.to(tl.uint32, bitcast=True)


@triton.jit
def largest_in_tiles(bits, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr):
    if TILE_COLUMNS == 0 or bits.shape[1] <= TILE_COLUMNS:
        bits = tl.max(bits, 1, keep_dims=True)
    elif TILE_COLUMNS > 1:
        bits = tl.max(tl.reshape(bits, [bits.shape[0], bits.shape[1] // TILE_COLUMNS, TILE_COLUMNS]), 2)
    if TILE_ROWS != 1:
        bits = tl.max(bits, 0, keep_dims=True)
    return tl.minimum(bits, tl.full([1, 1], INF_BITS, tl.uint32)).to(tl.int32, bitcast=True)


@triton.jit
def fold_gains(output, values, row, column, rows, columns):
    """The fold runs along the output's columns."""
    if output.IS_FLIPPED:
        fold = load_tiles(output.fold, values, row, column, rows, columns, 1, 0)
    else:
        fold = load_tiles(output.fold, values, row, column, rows, columns, 0, 1)
    return fold * _FOLD_GAIN


@triton.jit
def folded_bits(output, values, row, column, rows, columns):
    if output.fold is None:
        bits = magnitude_bits(values, None)
    else:
        bits = magnitude_bits(values, fold_gains(output, values, row, column, rows, columns))
    return bits


@triton.jit
def raise_amax(output, bits, row, column, rows, columns):
    tiles, inside = tile_offsets(bits, row, column, rows, columns, output.TILE_ROWS, output.TILE_COLUMNS)
    largest = largest_in_tiles(bits, output.TILE_ROWS, output.TILE_COLUMNS)
    tl.atomic_max(output.amax + tiles, largest, inside, sem="relaxed")


@triton.jit
def scales_for(output, amax_bits):
    FP8_MAX: tl.constexpr = 448.0 if output.data.dtype.element_ty == tl.float8e4nv else 57344.0
    amax = amax_bits.to(tl.float32, bitcast=True)
    if output.POWER_OF_TWO:
        bits = tl.maximum(amax * (1.75 / FP8_MAX), _SMALLEST_SCALE).to(tl.int32, bitcast=True)
        scales = ((bits + _CARRY_PAST_MAX) & INF_BITS).to(tl.float32, bitcast=True)
    else:
        scales = tl.maximum(amax * (1 / FP8_MAX), _SMALLEST_SCALE)
    return scales


@triton.jit
def _pinned(fp8):
    """The same bytes, through a reduction of one element each, which costs no instruction.

    Triton would otherwise transpose a kernel's inputs instead, and compute everything a second time.
    """
    codes = tl.reshape(fp8.to(tl.uint8, bitcast=True), [fp8.shape[0], fp8.shape[1], 1])
    return tl.max(codes, 2).to(tl.uint8).to(fp8.dtype, bitcast=True)


@triton.jit
def write_scaled(output, values, scales, row, column, rows, columns):
    if output.fold is not None:
        values *= fold_gains(output, values, row, column, rows, columns)
    if output.POWER_OF_TWO:
        # Negates the exponent. The maximum takes inf to zero.
        factors = tl.maximum(0x7F000000 - scales.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)
    else:
        factors = tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)
    scaled = times_tiles(values, factors)
    if output.MAY_SATURATE:
        # Saturating would hide an inf, which this makes NaN. Adding a zero of the same sign keeps -0.
        scaled += values * 0.0
    fp8 = scaled.to(output.data.dtype.element_ty)
    if output.IS_FLIPPED:
        store_block(output.data, tl.trans(_pinned(fp8)), output.stride, column, row, columns, rows)
    else:
        store_block(output.data, fp8, output.stride, row, column, rows, columns)
    return fp8


@triton.jit
def _scales_of_block(output, values, row, column, rows, columns):
    TILE_ROWS: tl.constexpr = output.TILE_ROWS
    TILE_COLUMNS: tl.constexpr = output.TILE_COLUMNS
    if output.SCALE_IS_GIVEN:
        scales = load_tiles(output.scale, values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
    else:
        if output.amax is None:
            tl.static_assert(values.shape[0] >= TILE_ROWS and TILE_ROWS > 0, "a tile must lie in one block")
            bits = folded_bits(output, values, row, column, rows, columns)
            amax = largest_in_tiles(bits, TILE_ROWS, TILE_COLUMNS)
        else:
            amax = load_tiles(output.amax, values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
        scales = scales_for(output, amax)
        tiles, inside = tile_offsets(values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
        # The block at a tile's corner writes its scale.
        is_corner = ((TILE_ROWS != 0) | (row == 0)) & ((TILE_COLUMNS != 0) | (column == 0))
        tl.store(output.scale + tiles, scales, inside & is_corner)
    return scales


@triton.jit
def emit(output, values, row, column, rows, columns):
    if output.scale is not None:
        scales = _scales_of_block(output, values, row, column, rows, columns)
        write_scaled(output, values, scales, row, column, rows, columns)
    elif output.data is not None:
        store_block(output.data, values, output.stride, row, column, rows, columns)
    elif output.amax is not None:
        bits = folded_bits(output, values, row, column, rows, columns)
        raise_amax(output, bits, row, column, rows, columns)


@triton.jit
def emit_in_turn(each, running, values, largest, row, column, rows, columns):
    """For a program that takes many blocks of the same columns. Returns `largest`, raised for `running`.

    If `each` is written, `running` measures those bytes.
    """
    if each.data is None:
        emit(each, values, row, column, rows, columns)
    else:
        scales = _scales_of_block(each, values, row, column, rows, columns)
        values = write_scaled(each, values, scales, row, column, rows, columns).to(tl.float32) * scales
    if running.amax is not None:
        largest = tl.maximum(largest, folded_bits(running, values, row, column, rows, columns))
    return largest
