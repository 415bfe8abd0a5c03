"""The two passes over a chunk of logits: its statistics, then its gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, next_power_of_two

_LARGEST_BLOCK = 4096


@triton.jit
def log_sum_exp_kernel(logits, result, columns: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    # A finite start keeps -inf logits from giving exp(-inf + inf).
    largest = tl.full([], -3.0e38, tl.float32)
    total = tl.zeros([], tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * columns + column, column < columns, other=-float("inf")).to(
            tl.float32
        )
        raised = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised))
        largest = raised
    tl.store(result + row, largest + tl.log(total))


@triton.jit
def logit_gradient_kernel(logits, log_totals, targets, counted, columns, BLOCK: tl.constexpr):
    across = tl.cdiv(columns, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across) * BLOCK + tl.arange(0, BLOCK)
    place, inside = logits + row * columns + column, column < columns
    values = tl.load(place, inside, other=-float("inf")).to(tl.float32)
    gradient = tl.exp(values - tl.load(log_totals + row)) - (column == tl.load(targets + row)).to(tl.float32)
    gradient = tl.where(tl.load(counted + row) != 0, gradient, 0.0)
    tl.store(place, gradient.to(logits.dtype.element_ty), inside)


def _block(logits: Tensor) -> int:
    return min(next_power_of_two(logits.shape[1]), _LARGEST_BLOCK)


def log_sum_exp(logits: Tensor) -> Tensor:
    rows, columns = logits.shape
    result = logits.new_empty(rows, dtype=torch.float32)
    launch(
        log_sum_exp_kernel, rows, logits, result, columns, writes=(result,), BLOCK=_block(logits), num_warps=8
    )
    return result


def into_gradient(logits: Tensor, log_totals: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
    rows, columns = logits.shape
    launch(
        logit_gradient_kernel,
        rows * blocks(columns, _block(logits)),
        logits,
        log_totals,
        targets,
        counted.view(torch.uint8),
        columns,
        writes=(),
        updates=(logits,),
        BLOCK=_block(logits),
        num_warps=8,
    )
    return logits
