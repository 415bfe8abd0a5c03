"""The cast from any source: amax, scale, fold, cast and transposition.

A block that holds whole tiles is cast in one launch. Larger tiles take a measuring launch first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...recipe import BLOCK, E4M3, ROW, WHOLE, Tile
from ..opaque import opaque
from ..operands import Casts, Measured, Quantized, Rounded, Source, Target, is_producer, shape_of, stored
from . import tuning
from .blocks import INF_BITS, Stored, as_argument, block_origin, element_offsets, load_block, store_block
from .launch import blocks, launch
from .outputs import (
    Output,
    casting,
    emit,
    emit_in_turn,
    folded_bits,
    in_turn,
    largest_in_tiles,
    magnitude_bits,
    measuring,
    raise_amax,
    result_of,
    scales_for,
    write_scaled,
)
from .tuning import Block, Turns


class Loader(NamedTuple):
    """How a kernel gets a block of a source: `function(arguments, row, column, rows, columns, *block)`."""

    function: Any
    # A tuple that holds tuples must end with a constant, or Triton 3.6 loses their constants inside a loop.
    arguments: Any
    # What the function writes on the way, and the same as the source's by-products.
    writes: Sequence[Tensor | None] = ()
    byproducts: tuple[Any, ...] = ()
    # The arguments that give the same values and write nothing.
    rereading: Any = None
    # Columns read for each one given.
    width: int = 1
    needs_whole_rows: bool = False
    # In place of the usual one, unless the cast's own tiles decide.
    block: Block | None = None


class _Matrix(NamedTuple):
    stored: Stored
    ROUNDING: Any


@triton.jit
def load_matrix(matrix, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    values = load_block(matrix.stored, row, column, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    if matrix.stored.data.dtype.element_ty.primitive_bitwidth == 8:
        bits = values.to(tl.int32, bitcast=True)
        # The largest floats round up to 2 ** 128: step back from inf.
        values = (bits - ((bits & 0x7FFFFFFF) == INF_BITS).to(tl.int32)).to(tl.float32, bitcast=True)
    if matrix.ROUNDING == "bf16":
        values = values.to(tl.bfloat16).to(tl.float32)
    elif matrix.ROUNDING == "fp16":
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def cast_kernel(
    source, rows, columns, observed, straight, flipped,
    LOAD: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = block_origin(columns, BLOCK_ROWS, BLOCK_COLUMNS)
    # The last rows first: the pass before this one left them in the cache.
    row = (tl.cdiv(rows, BLOCK_ROWS) - 1) * BLOCK_ROWS - row
    values = LOAD(source, row, column, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    if observed is not None:
        amax = largest_in_tiles(magnitude_bits(values, None), 0, 0)
        tl.atomic_max(observed + tl.zeros([1, 1], tl.int32), amax, sem="relaxed")
    emit(straight, values, row, column, rows, columns)
    emit(flipped, values, row, column, rows, columns)


@triton.jit
def measuring_kernel(
    source, rows, columns, each, running,
    LOAD: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program takes many blocks of the same columns, so that its threads compare those only once."""
    first, column = block_origin(columns, BLOCK_ROWS, BLOCK_COLUMNS)
    step = tl.num_programs(0) // tl.cdiv(columns, BLOCK_COLUMNS) * BLOCK_ROWS
    largest = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.uint32)
    for row in tl.range(first, rows, step, num_stages=STAGES):
        values = LOAD(source, row, column, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
        largest = emit_in_turn(each, running, values, largest, row, column, rows, columns)
    if running.amax is not None:
        raise_amax(running, largest, 0, column, rows, columns)


@triton.jit
def long_row_kernel(
    source, rereading, rows, columns, output, LOAD: tl.constexpr, PARTS: tl.constexpr, PART: tl.constexpr
):
    """A row too long for registers is read twice, the second time from the cache and from its end."""
    row = tl.program_id(0)
    bits = tl.zeros([1, PART], tl.uint32)
    for part in range(PARTS):
        values = LOAD(source, row, part * PART, rows, columns, 1, PART)
        bits = tl.maximum(bits, folded_bits(output, values, row, part * PART, rows, columns))
    scale = scales_for(output, largest_in_tiles(bits, 1, 0))
    tl.store(output.scale + row + tl.zeros([1, 1], tl.int32), scale)
    for part in range(PARTS):
        column = (PARTS - 1 - part) * PART
        values = LOAD(rereading, row, column, rows, columns, 1, PART)
        write_scaled(output, values, scale, row, column, rows, columns)


@triton.jit
def transpose_kernel(source, source_stride, flipped, rows, columns, SIDE: tl.constexpr):
    row, column = block_origin(columns, SIDE, SIDE)
    down, across = row + tl.arange(0, SIDE), column + tl.arange(0, SIDE)
    offsets, inside = element_offsets(down[:, None], across[None, :], source_stride, columns, rows)
    store_block(flipped, tl.trans(tl.load(source + offsets, inside)), rows, column, row, columns, rows)


def transposed(data: Tensor) -> Tensor:
    """`data.t().contiguous()` for one-byte elements with unit column stride."""
    rows, columns = data.shape
    flipped = data.new_empty((columns, rows))
    programs = blocks(rows, BLOCK) * blocks(columns, BLOCK)
    arguments = (data, data.stride(0), flipped, rows, columns)
    launch(transpose_kernel, programs, *arguments, writes=[flipped], SIDE=BLOCK, num_warps=8)
    return flipped


def quantize(
    source: Source, straight: Target | None, flipped: Target | None, out: Tensor | None = None
) -> Casts:
    """Casts `source`, its transpose, or both. `out` receives the untransposed bytes."""
    byproducts = None
    if straight and flipped and flipped.from_straight and not isinstance(source, Measured):
        source, byproducts = _rows_with_column_amax(source, straight, flipped)
    amaxes: tuple[Tensor | None, Tensor | None] = (None, None)
    finished = None
    if isinstance(source, Measured):
        amaxes = source.amax, source.flipped_amax
        source = source.data
        if isinstance(source, Quantized):
            finished, straight = source, None
    elif any(to_measure := targets_to_measure(straight, flipped)):
        amaxes = measuring_pass(source, *to_measure)
    if _share_an_amax(straight, flipped):
        amaxes = (amaxes[0], amaxes[0])
    first, second, late_byproducts = casting_pass(source, straight, flipped, amaxes, out)
    return Casts(
        result_of(straight, False, *first) if straight else finished,
        flipped and result_of(flipped, True, *second),
        late_byproducts if byproducts is None else byproducts,
    )


def _rows_with_column_amax(source: Source, straight: Target, flipped: Target) -> tuple[Measured, Any]:
    if shape_of(source)[1] <= tuning.LONGEST_ROW_IN_TURN:
        return rows_pass(source, straight, flipped)
    rows, _, byproducts = quantize(source, straight, None)
    assert rows is not None
    return Measured(rows, *measuring_pass(rows, None, flipped)), byproducts


def tile_amax(source: Source, tile: Tile) -> Tensor:
    return measuring_pass(source, Target(E4M3, tile), None)[0].view(torch.float32)


def targets_to_measure(
    straight: Target | None, flipped: Target | None
) -> tuple[Target | None, Target | None]:
    """Those whose amax no single program sees."""
    if straight and straight.tile == ROW and not flipped:
        return None, None
    targets = straight, None if _share_an_amax(straight, flipped) else flipped
    first, second = (t if t and t.scale is None and None in t.tile else None for t in targets)
    return first, second


def _share_an_amax(*targets: Target | None) -> bool:
    return all(t and t.tile == WHOLE and t.fold is None and t.scale is None for t in targets)


@opaque
def measuring_pass(source: Source, straight: Target | None, flipped: Target | None) -> tuple[Any, Any]:
    like, shape = stored(source), shape_of(source)
    loader = _loader(source.again(()) if is_producer(source) else source)
    first, second = measuring(like, shape, straight, False), measuring(like, shape, flipped, True)
    turns = tuning.GRADIENT_ROWS.of(shape[1]) if loader.needs_whole_rows else tuning.MEASURING
    _run_in_turn(loader, shape, turns, *in_turn(first, second))
    return first.amax, second.amax


@opaque
def rows_pass(source: Source, straight: Target, flipped: Target) -> tuple[Measured, Any]:
    """Casts whole rows, and measures those bytes for the transposed cast."""
    like, shape, loader = stored(source), shape_of(source), _loader(source)
    first, second = casting(like, shape, straight, False), measuring(like, shape, flipped, True)
    _run_in_turn(loader, shape, tuning.GRADIENT_ROWS.of(shape[1]), first, second)
    return Measured(result_of(straight, False, first.data, first.scale), None, second.amax), loader.byproducts


@opaque
def casting_pass(
    source: Source,
    straight: Target | None,
    flipped: Target | None,
    amaxes: tuple[Tensor | None, Tensor | None],
    out: Tensor | None,
) -> tuple[Any, Any, Any]:
    like, shape, loader = stored(source), shape_of(source), _loader(source)
    first = casting(like, shape, straight, False, amaxes[0], out)
    second = casting(like, shape, flipped, True, amaxes[1])
    observed = next((t.observed for t in (straight, flipped) if t and t.observed is not None), None)
    finds_row_amax = bool(straight and straight.tile == ROW and straight.scale is None) and amaxes[0] is None
    if not (finds_row_amax or loader.needs_whole_rows):
        _run(loader, shape, _block(loader, straight, flipped), observed, first, second)
    elif loader.needs_whole_rows or shape[1] * loader.width <= tuning.LONGEST_HELD_ROW:
        block = tuning.whole_rows(shape[1], tuning.HELD_BY_A_THREAD // loader.width)
        _run(loader, shape, block, observed, first, second)
    else:
        assert observed is None
        _run_long_rows(loader, shape, first)
    return (first.data, first.new_scale), (second.data, second.new_scale), loader.byproducts


_ROUNDINGS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def _loader(source: Source) -> Loader:
    if is_producer(source):
        return source.loader()
    rounding = _ROUNDINGS.get(source.dtype, "none") if isinstance(source, Rounded) else "none"
    matrix = _Matrix(as_argument(source), tl.constexpr(rounding))  # type: ignore[arg-type]
    return Loader(load_matrix, matrix, rereading=matrix)


def _block(loader: Loader, straight: Target | None, flipped: Target | None) -> Block:
    if flipped is None and straight is not None and straight.tile[0] != BLOCK and loader.block is None:
        return tuning.STRAIGHT._replace(rows=tuning.STRAIGHT.rows // loader.width)
    if any(target and BLOCK in target.tile for target in (straight, flipped)):
        return tuning.WHOLE_TILES
    return loader.block or (tuning.BOTH_WAYS if straight else tuning.FLIPPED)


def _run(
    loader: Loader,
    shape: tuple[int, int],
    block: Block,
    observed: Tensor | None,
    straight: Output,
    flipped: Output,
) -> None:
    bits = None if observed is None else observed.view(torch.int32)
    launch(
        cast_kernel,
        block.programs(shape),
        *(loader.arguments, *shape, bits, straight, flipped),
        writes=[*loader.writes, *straight.written, *flipped.written],
        LOAD=loader.function,
        **block.constants,
    )


def _run_in_turn(loader: Loader, shape: tuple[int, int], turns: Turns, each: Output, running: Output) -> None:
    launch(
        measuring_kernel,
        turns.programs(shape),
        *(loader.arguments, *shape, each, running),
        writes=[*loader.writes, *each.written, *running.written],
        LOAD=loader.function,
        **turns.constants,
    )


def _run_long_rows(loader: Loader, shape: tuple[int, int], output: Output) -> None:
    part = tuning.LONG_ROW_PART.columns // loader.width
    launch(
        long_row_kernel,
        shape[0],
        *(loader.arguments, loader.rereading, *shape, output),
        writes=[*loader.writes, *output.written],
        LOAD=loader.function,
        PARTS=blocks(int(shape[1]), part),
        PART=part,
        num_warps=tuning.LONG_ROW_PART.warps,
    )
