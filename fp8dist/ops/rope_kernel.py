"""RoPE on a fused projection, and its gradient as the source of a cast."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..cast.kernels import tuning
from ..cast.kernels.blocks import as_argument, block_origin, element_offsets, load_columns
from ..cast.kernels.cast import Loader
from ..cast.kernels.launch import launch
from ..cast.opaque import opaque
from ..cast.operands import Matrix, shape_of, stored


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
def _places(heads, down, across):
    """The fused projection's offsets among the queries and among the keys or values, and each head's place.

    Triton 3.8 would move elements one by one through a choice of pointers, so the three take masks instead.
    """
    head, within = across // heads.HEAD_DIM, across % heads.HEAD_DIM
    kv_head, place = head // (heads.GROUP + 2), head % (heads.GROUP + 2)
    start = down.to(tl.int64)[:, None] * (heads.KV_HEADS * heads.HEAD_DIM)
    of_queries = start * heads.GROUP + ((kv_head * heads.GROUP + place) * heads.HEAD_DIM + within)[None, :]
    return of_queries, start + (kv_head * heads.HEAD_DIM + within)[None, :], (place - heads.GROUP)[None, :]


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
    partners = load_columns(source, down, across + _to_partners(heads, across), rows, columns)
    result = _rotated(heads, values, partners, down, across, inside, 1.0).to(heads.q.dtype.element_ty)
    of_queries, of_others, place = _places(heads, down, across)
    tl.store(heads.q + of_queries, result, inside & (place < 0))
    tl.store(heads.k + of_others, result, inside & (place == 0))
    tl.store(heads.v + of_others, result, inside & (place > 0))


@triton.jit
def _either(first, is_first, second, is_second):
    return tl.where(is_first, tl.load(first, is_first, other=0.0), tl.load(second, is_second, other=0.0))


@triton.jit
def load_rotated_gradient(
    heads, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    down, across = row + tl.arange(0, BLOCK_ROWS), column + tl.arange(0, BLOCK_COLUMNS)
    _, inside = element_offsets(down[:, None], across[None, :], 0, columns, rows)
    of_queries, of_others, place = _places(heads, down, across)
    is_query, is_key = inside & (place < 0), inside & (place == 0)
    step = _to_partners(heads, across)[None, :]
    values = _either(heads.q + of_queries, is_query, heads.k + of_others, is_key)
    values = tl.where(place > 0, tl.load(heads.v + of_others, inside & (place > 0), other=0.0), values)
    partners = _either(heads.q + of_queries + step, is_query, heads.k + of_others + step, is_key)
    return _rotated(heads, values.to(tl.float32), partners.to(tl.float32), down, across, inside, -1.0)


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


def gradient_loader(gradient: Any) -> Loader:
    heads = _heads(*gradient)
    return Loader(load_rotated_gradient, heads, rereading=heads)
