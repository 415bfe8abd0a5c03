"""One kernel for every cast: amax, scale, fold, cast and transposition, from any source.

A block that holds whole tiles is cast in one pass. Larger tiles take a measuring pass first.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..operands import (
    FOLD_GAIN,
    Gated,
    Normalized,
    Quantized,
    Rounded,
    Source,
    Target,
    grid_shape,
    shape_of,
    stored,
)
from ..recipe import BLOCK, E4M3, ROW, ROW_BLOCK, Tile
from .blocks import (
    INF_BITS,
    block_origin,
    element_offsets,
    inverse_rms,
    load_block,
    load_tiles,
    split_gate_and_up,
    store_block,
    tile_offsets,
    tile_sides,
    times_tiles,
)
from .launch import blocks, launch, next_power_of_two, with_unit_column_stride

# The longest row that one program holds in registers.
LONGEST_ROW = 16384

_FOLD_GAIN = tl.constexpr(FOLD_GAIN)
_SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)
_CARRY_PAST_MAX = tl.constexpr(reference.CARRY_PAST_MAX)
_ROUNDINGS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@triton.jit
def _amax_bits(values, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr):
    # As integers, magnitudes keep their order and NaN is above inf. That also avoids the NaN-propagating
    # maximum, which Triton 3.8 can miscompile beside a transposed one-byte store.
    bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if TILE_COLUMNS == 0 or values.shape[1] <= TILE_COLUMNS:
        bits = tl.max(bits, 1, keep_dims=True)
    elif TILE_COLUMNS > 1:
        bits = tl.max(tl.reshape(bits, [values.shape[0], values.shape[1] // TILE_COLUMNS, TILE_COLUMNS]), 2)
    if TILE_ROWS != 1:
        bits = tl.max(bits, 0, keep_dims=True)
    return tl.minimum(bits, INF_BITS)


@triton.jit
def _scale_for(amax_bits, FP8_MAX: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    amax = amax_bits.to(tl.float32, bitcast=True)
    if POWER_OF_TWO:
        bits = tl.maximum(amax * (1.75 / FP8_MAX), _SMALLEST_SCALE).to(tl.int32, bitcast=True)
        scale = ((bits + _CARRY_PAST_MAX) & INF_BITS).to(tl.float32, bitcast=True)
    else:
        scale = tl.maximum(amax * (1 / FP8_MAX), _SMALLEST_SCALE)
    return scale


@triton.jit
def _reciprocal(scales, POWER_OF_TWO: tl.constexpr):
    if POWER_OF_TWO:
        # Negates the exponent. The maximum takes inf to zero.
        result = tl.maximum(0x7F000000 - scales.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)
    else:
        result = tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)
    return result


@triton.jit
def _emit(
    values,
    row,
    column,
    rows,
    columns,
    data,
    row_stride,
    scale,
    amax,
    fold,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    SCALE_IS_GIVEN: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):
    """Casts a block into `data`. With no `data`, only raises `amax`."""
    if fold is not None:
        across = column + tl.arange(0, values.shape[1])
        values *= (tl.load(fold + across, across < columns, other=0.0) * _FOLD_GAIN)[None, :]
    tiles, inside = tile_offsets(values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
    if data is None:
        tl.atomic_max(amax + tiles, _amax_bits(values, TILE_ROWS, TILE_COLUMNS), inside, sem="relaxed")
    else:
        if SCALE_IS_GIVEN:
            scales = load_tiles(scale, values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
        else:
            if amax is None:
                amax_bits = _amax_bits(values, TILE_ROWS, TILE_COLUMNS)
            else:
                amax_bits = load_tiles(amax, values, row, column, rows, columns, TILE_ROWS, TILE_COLUMNS)
            FP8_MAX: tl.constexpr = 448.0 if data.dtype.element_ty == tl.float8e4nv else 57344.0
            scales = _scale_for(amax_bits, FP8_MAX, POWER_OF_TWO)
            # The block at a tile's corner writes its scale.
            is_corner = ((TILE_ROWS != 0) | (row == 0)) & ((TILE_COLUMNS != 0) | (column == 0))
            tl.store(scale + tiles, scales, inside & is_corner)
        scaled = times_tiles(values, _reciprocal(scales, POWER_OF_TWO))
        if SCALE_IS_GIVEN:
            # The conversion saturates, which would hide an inf.
            is_finite = (values.to(tl.int32, bitcast=True) & INF_BITS) != INF_BITS
            scaled = tl.where(is_finite, scaled, float("nan"))
        store_block(data, scaled, row_stride, row, column, rows, columns)


@triton.jit
def cast_kernel(
    source,
    source_stride,
    source_scale,
    norm_weight,
    eps,
    rows,
    columns,
    observed,
    data,
    data_stride,
    scale,
    amax,
    fold,
    flipped_data,
    flipped_stride,
    flipped_scale,
    flipped_amax,
    flipped_fold,
    PRODUCER: tl.constexpr,
    SOURCE_TILE_ROWS: tl.constexpr,
    SOURCE_TILE_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    SCALE_IS_GIVEN: tl.constexpr,
    FLIPPED_TILE_ROWS: tl.constexpr,
    FLIPPED_TILE_COLUMNS: tl.constexpr,
    FLIPPED_SCALE_IS_GIVEN: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    row, column = block_origin(columns, BLOCK_ROWS, BLOCK_COLUMNS)
    WIDTH: tl.constexpr = 2 if PRODUCER == "swiglu" else 1
    values = load_block(
        source, source_scale, source_stride, row, column * WIDTH, rows, columns * WIDTH,
        BLOCK_ROWS, BLOCK_COLUMNS * WIDTH, SOURCE_TILE_ROWS, SOURCE_TILE_COLUMNS,
    )  # fmt: skip
    if PRODUCER == "bf16":
        values = values.to(tl.bfloat16).to(tl.float32)
    elif PRODUCER == "fp16":
        values = values.to(tl.float16).to(tl.float32)
    elif PRODUCER == "swiglu":
        gate, up = split_gate_and_up(values)
        values = gate * tl.sigmoid(gate) * up
    elif PRODUCER == "rmsnorm":
        across = tl.arange(0, BLOCK_COLUMNS)
        _, inside = element_offsets(
            (row + tl.arange(0, BLOCK_ROWS))[:, None], across[None, :], 0, columns, rows
        )
        values = tl.where(inside, values * inverse_rms(values, columns, eps), 0.0)
        if norm_weight is not None:
            values *= tl.load(norm_weight + across, across < columns, other=0.0).to(tl.float32)[None, :]

    if observed is not None:
        tl.atomic_max(observed + tl.zeros([1, 1], tl.int32), _amax_bits(values, 0, 0), sem="relaxed")
    if data is not None and scale is None:
        store_block(data, values, data_stride, row, column, rows, columns)
    elif data is not None or amax is not None:
        _emit(
            values, row, column, rows, columns, data, data_stride, scale, amax, fold,
            TILE_ROWS, TILE_COLUMNS, SCALE_IS_GIVEN, POWER_OF_TWO,
        )  # fmt: skip
    if flipped_data is not None or flipped_amax is not None:
        _emit(
            tl.trans(values), column, row, columns, rows,
            flipped_data, flipped_stride, flipped_scale, flipped_amax, flipped_fold,
            FLIPPED_TILE_ROWS, FLIPPED_TILE_COLUMNS, FLIPPED_SCALE_IS_GIVEN, POWER_OF_TWO,
        )  # fmt: skip


@triton.jit
def transpose_kernel(source, source_stride, flipped, rows, columns, SIDE: tl.constexpr):
    row, column = block_origin(columns, SIDE, SIDE)
    down, across = row + tl.arange(0, SIDE), column + tl.arange(0, SIDE)
    offsets, inside = element_offsets(down[:, None], across[None, :], source_stride, columns, rows)
    store_block(flipped, tl.trans(tl.load(source + offsets, inside)), rows, column, row, columns, rows)


def transposed(data: Tensor) -> Tensor:
    """`data.t().contiguous()` for one-byte elements with unit column stride."""
    rows, columns = data.shape
    flipped = data.new_empty((columns, rows), dtype=torch.uint8)
    programs = blocks(rows, BLOCK) * blocks(columns, BLOCK)
    arguments = (data.view(torch.uint8), data.stride(0), flipped, rows, columns)
    launch(transpose_kernel, programs, *arguments, writes=[flipped], SIDE=BLOCK, num_warps=8)
    return flipped.view(data.dtype)


def quantize(
    source: Source, straight: Target | None, flipped: Target | None, out: Tensor | None = None
) -> tuple[Quantized | None, Quantized | None]:
    """Casts `source`, its transpose, or both. `out` receives the untransposed bytes."""
    kernel = _Launcher(source, straight, flipped)
    outputs = (
        straight and _Output(kernel.source, straight, kernel.shape, kernel.block, out),
        flipped and _Output(kernel.source, flipped, kernel.shape[::-1], kernel.block[::-1], None),
    )
    if any(output and output.amax is not None for output in outputs):
        kernel.run(None, *(output.measuring() if output else _UNUSED for output in outputs))
    observed = next((t.observed for t in (straight, flipped) if t and t.observed is not None), None)
    kernel.run(observed, *(output.casting() if output else _UNUSED for output in outputs))
    return outputs[0].result if outputs[0] else None, outputs[1].result if outputs[1] else None


def tile_amax(source: Source, tile: Tile) -> Tensor:
    kernel = _Launcher(source, Target(E4M3, tile), None)
    amax = kernel.source.new_zeros(grid_shape(kernel.shape, tile), dtype=torch.int32)
    kernel.run(None, (None, 0, None, amax, None), _UNUSED)
    return amax.view(torch.float32)


def materialize(source: Source, dtype: torch.dtype) -> Tensor:
    kernel = _Launcher(source, Target(E4M3, ROW_BLOCK), None)
    values = kernel.source.new_empty(kernel.shape, dtype=dtype)
    kernel.run(None, (values, values.stride(0), None, None, None), _UNUSED)
    return values


# The kernel's arguments for one output: data, row stride, scale, amax, fold.
_Arguments = tuple[Tensor | None, int, Tensor | None, Tensor | None, Tensor | None]
_UNUSED: _Arguments = (None, 0, None, None, None)


class _Output:
    def __init__(
        self, like: Tensor, target: Target, shape: tuple[int, int], block: tuple[int, int], out: Tensor | None
    ) -> None:
        self.amax = None
        self.fold = None if target.fold is None else target.fold.contiguous()
        if target.scale is not None:
            scale = target.scale.contiguous()
        else:
            grid = grid_shape(shape, target.tile)
            scale = like.new_empty(grid, dtype=torch.float32)
            if 0 in shape:
                # No program will run to write it.
                scale.fill_(reference.SMALLEST_SCALE)
            if any((side or n) > held for side, n, held in zip(target.tile, shape, block, strict=True)):
                self.amax = like.new_zeros(grid, dtype=torch.int32)
        data = like.new_empty(shape, dtype=target.dtype) if out is None else out
        self.result = Quantized(data, scale, target.tile)

    def measuring(self) -> _Arguments:
        return _UNUSED if self.amax is None else (None, 0, None, self.amax, self.fold)

    def casting(self) -> _Arguments:
        return self.result.data, self.result.data.stride(0), self.result.scale, self.amax, self.fold


class _Launcher:
    """What the measuring and the casting pass have in common."""

    def __init__(self, source: Source, straight: Target | None, flipped: Target | None) -> None:
        self.shape = rows, columns = shape_of(source)
        if isinstance(source, Normalized) and columns > LONGEST_ROW:
            source = reference.values(source)
        self.source = with_unit_column_stride(stored(source))
        producer, scale, source_tile, weight, eps = "none", None, ROW, None, 0.0
        if isinstance(source, Gated):
            producer, source = "swiglu", source.pairs
        if isinstance(source, Quantized):
            scale, source_tile = source.scale.contiguous(), source.tile
        elif isinstance(source, Rounded):
            producer = _ROUNDINGS.get(source.dtype, "none")
        elif isinstance(source, Normalized):
            producer, eps = "rmsnorm", source.eps
            weight = None if source.weight is None else source.weight.contiguous()
        self.arguments = (self.source, self.source.stride(0), scale, weight, eps, rows, columns)
        layouts = (t and (t.tile, t.scale is not None, t.power_of_two) for t in (straight, flipped))
        self.constants = _constants(producer, source_tile, next_power_of_two(columns), *layouts)
        self.block = self.constants["BLOCK_ROWS"], self.constants["BLOCK_COLUMNS"]
        self.programs = blocks(rows, self.block[0]) * blocks(columns, self.block[1])

    def run(self, observed: Tensor | None, straight: _Arguments, flipped: _Arguments) -> None:
        observed = None if observed is None else observed.view(torch.int32)
        writes = (straight[0], straight[2], flipped[0], flipped[2])
        arguments = (*self.arguments, observed, *straight, *flipped)
        launch(cast_kernel, self.programs, *arguments, writes=writes, **self.constants)


# An output's tile, whether its scale is given, and whether that is a power of two.
_Layout = tuple[Tile, bool, bool]


@functools.cache
def _constants(
    producer: str, source_tile: Tile, padded_columns: int, straight: _Layout | None, flipped: _Layout | None
) -> dict[str, Any]:
    tile, given, power_of_two = straight or (ROW, False, True)
    flipped_tile, flipped_given, _ = flipped or (ROW, False, True)
    one_pass_over_rows = not flipped and tile == ROW and padded_columns <= LONGEST_ROW
    if producer == "rmsnorm" or one_pass_over_rows:
        block_columns = max(padded_columns, 16)
        block_rows = max(2048 // block_columns, 1)
    else:
        block_columns = BLOCK
        # Tall enough for whole tiles, or else for 64-byte runs in the transposed output.
        block_rows = BLOCK if tile[0] == BLOCK or flipped_tile[1] == BLOCK else 64 if flipped else 32
    elements = block_rows * block_columns * (2 if producer == "swiglu" else 1)
    names = ("SOURCE_TILE", "TILE", "FLIPPED_TILE")
    return {
        **{
            f"{name}_{axis}": side
            for name, sides in zip(names, (source_tile, tile, flipped_tile), strict=True)
            for axis, side in zip(("ROWS", "COLUMNS"), tile_sides(sides), strict=True)
        },
        "PRODUCER": producer,
        "SCALE_IS_GIVEN": given,
        "FLIPPED_SCALE_IS_GIVEN": flipped_given,
        "POWER_OF_TWO": power_of_two,
        "BLOCK_ROWS": block_rows,
        "BLOCK_COLUMNS": block_columns,
        # About 32 elements a thread.
        "num_warps": min(max(elements // 1024, 4), 16),
    }
