"""The backward passes of RMSNorm and SwiGLU, each in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Normalized, Quantized, stored
from ..recipe import BLOCK, ROW
from .blocks import block_origin, inverse_rms, load_block, split_gate_and_up, store_block, tile_sides
from .launch import blocks, launch, next_power_of_two, with_unit_column_stride

# A program holds a row of the input, of the gradient, of the weight and of the weight's gradient.
LONGEST_ROW = 8192
# Each program writes a row of partial sums. A fixed number keeps the order of summation fixed.
_NORM_PROGRAMS = 512


@triton.jit
def rms_norm_backward_kernel(
    x, x_stride, grad, grad_stride, weight, grad_x, partial_sums, eps, rows, columns,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.arange(0, BLOCK_COLUMNS)
    if weight is not None:
        weights = tl.load(weight + across, across < columns, other=0.0).to(tl.float32)[None, :]
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    row = tl.program_id(0) * BLOCK_ROWS
    while row < rows:
        values = load_block(x, None, x_stride, row, 0, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS, 0, 0)
        grads = load_block(grad, None, grad_stride, row, 0, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS, 0, 0)
        is_row = (row + tl.arange(0, BLOCK_ROWS))[:, None] < rows
        inverse = tl.where(is_row, inverse_rms(values, columns, eps), 0.0)
        unit = values * inverse
        if weight is not None:
            sums += grads * unit
            grads *= weights
        along_unit = tl.sum(grads * unit, 1, keep_dims=True) / columns
        store_block(grad_x, (grads - unit * along_unit) * inverse, columns, row, 0, rows, columns)
        row += tl.num_programs(0) * BLOCK_ROWS
    if weight is not None:
        tl.store(partial_sums + tl.program_id(0) * columns + across, tl.sum(sums, 0), across < columns)


@triton.jit
def swiglu_backward_kernel(
    pairs, pairs_stride, pairs_scale, grad, grad_stride, grad_pairs, rows, columns,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = block_origin(columns, BLOCK_ROWS, BLOCK_COLUMNS)
    values = load_block(
        pairs, pairs_scale, pairs_stride, row, 2 * column, rows, 2 * columns,
        BLOCK_ROWS, 2 * BLOCK_COLUMNS, TILE_ROWS, TILE_COLUMNS,
    )  # fmt: skip
    gate, up = split_gate_and_up(values)
    grads = load_block(grad, None, grad_stride, row, column, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS, 0, 0)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    both = tl.join(grads * up * (sigmoid + silu * (1 - sigmoid)), grads * silu)
    store_block(grad_pairs, tl.reshape(both, values.shape), 2 * columns, row, 2 * column, rows, 2 * columns)


def rms_norm_gradients(norm: Normalized, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, grad = with_unit_column_stride(norm.data), with_unit_column_stride(grad)
    rows, columns = x.shape
    block_columns = max(next_power_of_two(columns), 16)
    block_rows = max(2048 // block_columns, 1)
    programs = min(blocks(rows, block_rows), _NORM_PROGRAMS)
    grad_x = x.new_empty(x.shape)
    weight = None if norm.weight is None else norm.weight.contiguous()
    sums = None if weight is None else x.new_empty((programs, columns), dtype=torch.float32)
    launch(
        rms_norm_backward_kernel,
        programs,
        *(x, x.stride(0), grad, grad.stride(0), weight, grad_x, sums, norm.eps, rows, columns),
        writes=[grad_x, sums],
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        num_warps=min(block_rows * block_columns // 512, 16),
    )
    return grad_x, None if sums is None else sums.sum(0)


def swiglu_gradient(pairs: Tensor | Quantized, grad: Tensor, dtype: torch.dtype) -> Tensor:
    data, grad = with_unit_column_stride(stored(pairs)), with_unit_column_stride(grad)
    scale, tile = (pairs.scale.contiguous(), pairs.tile) if isinstance(pairs, Quantized) else (None, ROW)
    tile_rows, tile_columns = tile_sides(tile)
    rows, columns = grad.shape
    block_rows = 16
    grad_pairs = grad.new_empty(data.shape, dtype=dtype)
    launch(
        swiglu_backward_kernel,
        blocks(rows, block_rows) * blocks(columns, BLOCK),
        *(data, data.stride(0), scale, grad, grad.stride(0), grad_pairs, rows, columns),
        writes=[grad_pairs],
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=BLOCK,
    )
    return grad_pairs
