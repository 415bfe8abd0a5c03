"""Sums a source's columns, for a bias's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..opaque import opaque
from ..operands import Producer, stored
from . import tuning
from .blocks import block_origin
from .launch import blocks, launch


@triton.jit
def column_sums_kernel(
    source, rows, columns, partial_sums,
    LOAD: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    first, column = block_origin(columns, BLOCK_ROWS, BLOCK_COLUMNS)
    step = tl.num_programs(0) // tl.cdiv(columns, BLOCK_COLUMNS) * BLOCK_ROWS
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for row in tl.range(first, rows, step, num_stages=STAGES):
        sums += LOAD(source, row, column, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    across = column + tl.arange(0, BLOCK_COLUMNS)
    tl.store(partial_sums + first // BLOCK_ROWS * columns + across, tl.sum(sums, 0), across < columns)


@opaque
def partial_column_sums(source: Producer) -> Tensor:
    """A row for each program down the matrix, which keeps the order of summation fixed."""
    loader, turns, shape = source.loader(), tuning.SUMMING, source.shape
    programs = turns.programs(shape)
    down = programs // blocks(shape[1], turns.block.columns)
    sums = stored(source).new_empty((down, shape[1]), dtype=torch.float32)
    arguments = (loader.arguments, *shape, sums)
    launch(column_sums_kernel, programs, *arguments, writes=[sums], LOAD=loader.function, **turns.constants)
    return sums
