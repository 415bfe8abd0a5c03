"""The passes over a chunk of logits. `ops/softmax.py` defines what each computes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cast.kernels.blocks import block_origin, element_offsets, store_block
from ...cast.kernels.launch import blocks, launch, next_power_of_two

# Of the kernels that give a program part or all of one row.
ROW_BLOCK_COLUMNS = 4096
ROW_WARPS = 8
# Of the kernel that casts the gradient.
CAST_BLOCK_ROWS = 128
CAST_BLOCK_COLUMNS = 128
CAST_WARPS = 8


@triton.jit
def _exp(x):
    """Half the instructions of `tl.exp`, which takes care over subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _relative(values, largest, peak):
    return tl.where(peak != 0, _exp(values.to(tl.float32) - largest), 0.0)


@triton.jit
def logit_statistics_kernel(
    logits, targets, statistics, rows, columns: tl.constexpr, LOWEST: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * columns
    target = tl.load(targets + row).to(tl.int32)
    # A running maximum and sum for each 16-byte load, so that threads do not meet inside the loop.
    lanes = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    largest = tl.full([BLOCK // 8], LOWEST, tl.float32)
    total = tl.zeros([BLOCK // 8], tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + lanes
        values = tl.load(logits + column, column < columns, other=-float("inf")).to(tl.float32)
        values = tl.where(column == target, -float("inf"), values)
        raised = tl.maximum(largest, tl.max(values, 1))
        total = total * _exp(largest - raised) + tl.sum(_exp(values - raised[:, None]), 1)
        largest = raised
    overall = tl.max(largest)
    at_target = tl.load(logits + target, (target >= 0) & (target < columns), other=0.0).to(tl.float32)
    tl.store(statistics + row, overall)
    tl.store(statistics + rows + row, overall + tl.log(tl.sum(total * _exp(largest - overall))))
    tl.store(statistics + 2 * rows + row, tl.where(at_target == float("inf"), float("nan"), at_target))


@triton.jit
def logit_gradient_kernel(logits, targets, largest, peak, rest, columns, BLOCK: tl.constexpr):
    row, first = block_origin(columns, 1, BLOCK)
    column = first + tl.arange(0, BLOCK)
    place, inside = logits + row.to(tl.int64) * columns + column, column < columns
    row_peak = tl.load(peak + row)
    others = _relative(tl.load(place, inside), tl.load(largest + row), row_peak) * row_peak
    gradient = tl.where(column == tl.load(targets + row).to(tl.int32), -tl.load(rest + row), others)
    tl.store(place, gradient.to(logits.dtype.element_ty), inside)


@triton.jit
def cast_logit_gradient_kernel(
    logits,
    targets,
    largest,
    peak,
    rest,
    straight,
    flipped,
    flipped_stride,
    flipped_gain,
    rows,
    columns,
    STRAIGHT_GAIN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    row, column = block_origin(columns, BLOCK_ROWS, BLOCK_COLUMNS)
    across = column + tl.arange(0, BLOCK_COLUMNS)[None, :]
    # Four tokens' bytes are transposed as one word. Given bytes, Triton moves them singly, or else
    # transposes the logits and takes every exponential twice.
    down = row + 4 * tl.arange(0, BLOCK_ROWS // 4)
    offsets, inside = element_offsets(down[:, None], across, columns, columns, rows)
    # All loads come first, as none can be moved ahead of a store.
    quarters = (
        tl.load(logits + offsets, inside),
        tl.load(logits + offsets + columns, inside),
        tl.load(logits + offsets + 2 * columns, inside),
        tl.load(logits + offsets + 3 * columns, inside),
    )
    words = tl.zeros([BLOCK_ROWS // 4, BLOCK_COLUMNS], tl.uint32)
    for byte in tl.static_range(4):
        # Tokens past the end repeat the last, and are not stored.
        token = tl.minimum(down + byte, rows - 1)
        row_peak = tl.load(peak + token)[:, None]
        relative = _relative(quarters[byte], tl.load(largest + token)[:, None], row_peak)
        is_target = across == tl.load(targets + token).to(tl.int32)[:, None]
        if straight is not None:
            others = tl.where(is_target, 0.0, relative * STRAIGHT_GAIN)
            tl.store(straight + offsets + byte * columns, others.to(straight.dtype.element_ty), inside)
        if flipped is not None:
            gain = tl.load(flipped_gain + token)[:, None]
            at_target = -tl.load(rest + token)[:, None] * gain
            gradient = tl.where(is_target, at_target, relative * (row_peak * gain))
            bits = gradient.to(flipped.dtype.element_ty).to(tl.uint8, bitcast=True)
            words |= bits.to(tl.uint32) << (8 * byte)
    if flipped is not None:
        as_words = flipped.to(tl.pointer_type(tl.uint32))
        store_block(as_words, tl.trans(words), flipped_stride // 4, column, row // 4, columns, rows // 4)


@triton.jit
def hidden_gradient_kernel(
    product, weight, targets, peak, rest, result, vocabulary, dim, BLOCK: tl.constexpr
):
    row, first = block_origin(dim, 1, BLOCK)
    column = first + tl.arange(0, BLOCK)
    offsets, inside = row.to(tl.int64) * dim + column, column < dim
    target = tl.load(targets + row)
    is_here = (target >= 0) & (target < vocabulary)
    others = tl.load(product + offsets, inside).to(tl.float32) * tl.load(peak + row)
    own = tl.load(weight + target * dim + column, inside & is_here, other=0.0).to(tl.float32)
    tl.store(result + offsets, (others - own * tl.load(rest + row)).to(result.dtype.element_ty), inside)


def _along_rows(columns: int) -> dict[str, Any]:
    block = min(max(next_power_of_two(columns), 256), ROW_BLOCK_COLUMNS)
    # Each thread gets a load of 16 bytes at least.
    return {"BLOCK": block, "num_warps": min(block // 256, ROW_WARPS)}


def statistics(logits: Tensor, targets: Tensor, lowest: float) -> Tensor:
    rows, columns = logits.shape
    result = logits.new_empty((3, rows), dtype=torch.float32)
    arguments = (logits, targets, result, rows, columns)
    launch(logit_statistics_kernel, rows, *arguments, writes=(result,), LOWEST=lowest, **_along_rows(columns))
    return result


def into_gradient(logits: Tensor, targets: Tensor, largest: Tensor, peak: Tensor, rest: Tensor) -> None:
    rows, columns = logits.shape
    constants = _along_rows(columns)
    programs = rows * blocks(columns, constants["BLOCK"])
    arguments = (logits, targets, largest, peak, rest, columns)
    launch(logit_gradient_kernel, programs, *arguments, writes=(), updates=(logits,), **constants)


def cast_gradient(
    logits: Tensor,
    targets: Tensor,
    largest: Tensor,
    peak: Tensor,
    rest: Tensor,
    straight: Tensor | None,
    straight_gain: float,
    flipped: Tensor | None,
    flipped_gain: Tensor | None,
) -> None:
    rows, columns = logits.shape
    assert rows % 4 == 0
    launch(
        cast_logit_gradient_kernel,
        blocks(rows, CAST_BLOCK_ROWS) * blocks(columns, CAST_BLOCK_COLUMNS),
        *(logits, targets, largest, peak, rest),
        *(straight, flipped, 0 if flipped is None else flipped.stride(0), flipped_gain, rows, columns),
        writes=(straight, flipped),
        STRAIGHT_GAIN=straight_gain,
        BLOCK_ROWS=CAST_BLOCK_ROWS,
        BLOCK_COLUMNS=CAST_BLOCK_COLUMNS,
        num_warps=CAST_WARPS,
    )


def hidden_gradient(
    product: Tensor, weight: Tensor, targets: Tensor, peak: Tensor, rest: Tensor, out: Tensor
) -> None:
    rows, dim = product.shape
    constants = _along_rows(dim)
    programs = rows * blocks(dim, constants["BLOCK"])
    arguments = (product, weight, targets, peak, rest, out, len(weight), dim)
    launch(hidden_gradient_kernel, programs, *arguments, writes=(out,), **constants)
