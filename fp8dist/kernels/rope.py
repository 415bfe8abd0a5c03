"""RoPE on a fused projection, and its gradient as the source of a cast."""

from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..opaque import opaque
from ..operands import Matrix, shape_of, stored
from . import tuning
from .blocks import as_argument, block_origin, element_offsets, load_columns
from .cast import Loader
from .launch import launch

if TYPE_CHECKING:
    from ..ops.rope import RotatedGradient


class _Heads(NamedTuple):
    """Contiguous queries, keys and values, and the table of cosines and then sines."""

    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor
    positions: int
    HEAD_DIM: Any
    GROUP: Any
    KV_HEADS: Any


@triton.jit
def _pointers(heads, down, across):
    """Where the fused projection's columns lie among the queries, keys and values."""
    QUERIES: tl.constexpr = heads.GROUP * heads.HEAD_DIM
    head, within = across // heads.HEAD_DIM, across % heads.HEAD_DIM
    kv_head, place = head // (heads.GROUP + 2), head % (heads.GROUP + 2)
    is_query = place < heads.GROUP
    starts = tl.where(is_query, heads.q, tl.where(place == heads.GROUP, heads.k, heads.v))
    column = tl.where(is_query, kv_head * heads.GROUP + place, kv_head) * heads.HEAD_DIM + within
    stride = tl.where(is_query, QUERIES, heads.HEAD_DIM) * heads.KV_HEADS
    return (starts + column)[None, :] + down.to(tl.int64)[:, None] * stride[None, :]


@triton.jit
def _to_partners(heads, across):
    """From each column to the one that it turns with."""
    HALF: tl.constexpr = heads.HEAD_DIM // 2
    return (1 - (across // HALF) % 2 * 2) * HALF


@triton.jit
def _rotated(heads, values, partners, down, across, inside, DIRECTION: tl.constexpr):
    HALF: tl.constexpr = heads.HEAD_DIM // 2
    angles = heads.table + (down % heads.positions)[:, None] * HALF + (across % HALF)[None, :]
    cos = tl.load(angles, inside, other=0.0).to(tl.float32)
    sin = tl.load(angles + heads.positions * HALF, inside, other=0.0).to(tl.float32)
    sign = tl.where((across // HALF) % 2 == 0, -DIRECTION, DIRECTION)[None, :]
    is_value = (across // heads.HEAD_DIM) % (heads.GROUP + 2) > heads.GROUP
    return tl.where(is_value[None, :], values, values * cos + partners * (sin * sign))


@triton.jit
def rope_kernel(source, heads, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    row, column = block_origin(columns, BLOCK_ROWS, BLOCK_COLUMNS)
    down, across = row + tl.arange(0, BLOCK_ROWS), column + tl.arange(0, BLOCK_COLUMNS)
    _, inside = element_offsets(down[:, None], across[None, :], 0, columns, rows)
    values = load_columns(source, down, across, rows, columns)
    # Without the hints, Triton 3.8 loads the partners one by one.
    RUN: tl.constexpr = (heads.HEAD_DIM // 2) & -(heads.HEAD_DIM // 2)
    opposite = tl.max_contiguous(tl.multiple_of(across + _to_partners(heads, across), RUN), RUN)
    partners = load_columns(source, down, opposite, rows, columns)
    result = _rotated(heads, values, partners, down, across, inside, 1.0)
    tl.store(_pointers(heads, down, across), result.to(heads.q.dtype.element_ty), inside)


@triton.jit
def load_rotated_gradient(
    heads, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    down, across = row + tl.arange(0, BLOCK_ROWS), column + tl.arange(0, BLOCK_COLUMNS)
    _, inside = element_offsets(down[:, None], across[None, :], 0, columns, rows)
    pointers = _pointers(heads, down, across)
    values = tl.load(pointers, inside, other=0.0).to(tl.float32)
    partners = tl.load(pointers + _to_partners(heads, across)[None, :], inside, other=0.0).to(tl.float32)
    return _rotated(heads, values, partners, down, across, inside, -1.0)


def _heads(queries: Tensor, keys: Tensor, values: Tensor, table: Tensor) -> _Heads:
    head_dim = 2 * table.shape[-1]
    sizes = head_dim, queries.shape[1] // keys.shape[1], keys.shape[1] // head_dim
    q, k, v, table = (tensor.contiguous() for tensor in (queries, keys, values, table))
    return _Heads(q, k, v, table, table.shape[1], *(tl.constexpr(int(size)) for size in sizes))


@opaque
def split_and_rotate(qkv: Matrix, table: Tensor, group: int) -> tuple[Tensor, ...]:
    rows, columns = shape_of(qkv)
    width = columns // (group + 2)
    queries, keys, values = (stored(qkv).new_empty((rows, n)) for n in (group * width, width, width))
    launch(
        rope_kernel,
        tuning.ROPE.programs((rows, columns)),
        *(as_argument(qkv), _heads(queries, keys, values, table), rows, columns),
        writes=[queries, keys, values],
        **tuning.ROPE.constants,
    )
    return queries, keys, values


def gradient_loader(gradient: "RotatedGradient") -> Loader:
    heads = _heads(*gradient)
    return Loader(load_rotated_gradient, heads, rereading=heads)
