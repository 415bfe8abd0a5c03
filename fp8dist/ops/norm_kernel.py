"""The residual addition with RMSNorm, as a cast's source, and its backward pass."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..cast.kernels import tuning
from ..cast.kernels.blocks import Stored, as_argument, load_block, load_tiles, store_block
from ..cast.kernels.cast import Loader, targets_to_measure
from ..cast.kernels.launch import launch
from ..cast.kernels.outputs import casting, emit_in_turn, in_turn, measuring, raise_amax, result_of
from ..cast.opaque import opaque
from ..cast.operands import Matrix, Measured, Quantized, Target, stored


class _Arguments(NamedTuple):
    x: Stored
    residual: Stored
    weight: Tensor | None
    eps: float
    total: Tensor | None
    inverse_rms: Tensor
    END: None = None


@triton.jit
def _times_weight(values, weight, row, column, rows, columns):
    if weight is not None:
        values *= load_tiles(weight, values, row, column, rows, columns, 0, 1).to(tl.float32)
    return values


@triton.jit
def load_normalized(norm, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """Of whole rows."""
    values = load_block(norm.x, row, 0, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    if norm.residual.data is not None:
        values += load_block(norm.residual, row, 0, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    if norm.total is not None:
        store_block(norm.total, values, columns, row, 0, rows, columns)
        values = values.to(norm.total.dtype.element_ty).to(tl.float32)
    down = (row + tl.arange(0, BLOCK_ROWS))[:, None]
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / columns + norm.eps)
    tl.store(norm.inverse_rms + down, inverse, down < rows)
    return _times_weight(values * tl.where(down < rows, inverse, 0.0), norm.weight, row, 0, rows, columns)


@triton.jit
def reload_normalized(
    norm, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    values = load_block(norm.x, row, column, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    values *= load_tiles(norm.inverse_rms, values, row, column, rows, columns, 1, 0)
    return _times_weight(values, norm.weight, row, column, rows, columns)


@triton.jit
def norm_backward_kernel(
    norm, grad, residual_grad, grad_x, partial_sums, each, running, rows, columns,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    largest = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.uint32)
    for row in tl.range(
        tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS, num_stages=STAGES
    ):
        unit = load_block(norm.x, row, 0, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
        grads = load_block(grad, row, 0, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
        if residual_grad.data is not None:
            passed = load_block(residual_grad, row, 0, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
        inverse = load_tiles(norm.inverse_rms, unit, row, 0, rows, columns, 1, 0)
        unit *= inverse
        sums += grads * unit
        grads = _times_weight(grads, norm.weight, row, 0, rows, columns)
        result = (grads - unit * (tl.sum(grads * unit, 1, keep_dims=True) / columns)) * inverse
        if residual_grad.data is not None:
            result += passed
        store_block(grad_x, result, columns, row, 0, rows, columns)
        result = result.to(grad_x.dtype.element_ty).to(tl.float32)
        largest = emit_in_turn(each, running, result, largest, row, 0, rows, columns)
    if running.amax is not None:
        raise_amax(running, largest, 0, 0, rows, columns)
    if partial_sums is not None:
        # A row for each program, and not atomics, keeps the order of summation fixed.
        across = tl.arange(0, BLOCK_COLUMNS)
        tl.store(partial_sums + tl.program_id(0) * columns + across, tl.sum(sums, 0), across < columns)


def loader(norm: Any) -> Loader:
    if norm.inverse_rms is not None:
        arguments = _arguments(norm, None, norm.inverse_rms)
        return Loader(reload_normalized, arguments, rereading=arguments)
    like = stored(norm)
    total = None if norm.total_dtype is None else like.new_empty(norm.shape, dtype=norm.total_dtype)
    written = total, like.new_empty((norm.shape[0], 1), dtype=torch.float32)
    return Loader(load_normalized, _arguments(norm, *written), written, written, needs_whole_rows=True)


def _arguments(norm: Any, total: Tensor | None, inverse_rms: Any) -> _Arguments:
    weight = None if norm.weight is None else norm.weight.contiguous()
    return _Arguments(as_argument(norm.x), as_argument(norm.residual), weight, norm.eps, total, inverse_rms)


@opaque
def backward_pass(
    norm: Any,
    grad: Matrix,
    residual_grad: Tensor | None,
    straight: Target | None,
    flipped: Target | None,
) -> tuple[Tensor, Tensor | None, Any, Tensor | None]:
    """The input's gradient, parts of the weight's, and the first pass of that gradient's two casts."""
    x, shape = stored(norm), norm.shape
    turns = tuning.NORM_BACKWARD.of(shape[1])
    programs = turns.programs(shape)
    grad_x = x.new_empty(shape)
    sums = None if norm.weight is None else x.new_empty((programs, shape[1]), dtype=torch.float32)
    writes_fp8 = flipped is not None and flipped.from_straight
    first = (casting if writes_fp8 else measuring)(x, shape, straight, False)
    second = measuring(x, shape, flipped, True)
    launch(
        norm_backward_kernel,
        programs,
        *(_arguments(norm, None, norm.inverse_rms), as_argument(grad), as_argument(residual_grad)),
        *(grad_x, sums, *in_turn(first, second), *shape),
        writes=[grad_x, sums, *first.written, *second.written],
        **turns.constants,
    )
    cast = result_of(straight, False, first.data, first.scale) if straight and writes_fp8 else first.amax
    return grad_x, sums, cast, second.amax


def gradients(
    norm: Any, grad: Matrix, residual_grad: Tensor | None, *targets: Target | None
) -> tuple[Tensor, Tensor | None, Tensor | Measured]:
    """Of the input and the weight; and the input's again, as the source of the casts to `targets`."""
    to_measure = targets_to_measure(*targets)
    grad_x, sums, first, amax = backward_pass(norm, grad, residual_grad, *to_measure)
    source = Measured(first, None, amax) if isinstance(first, Quantized) else Measured(grad_x, first, amax)
    return grad_x, None if sums is None else sums.sum(0), source if any(to_measure) else grad_x
