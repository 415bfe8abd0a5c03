"""Decodes the FP8 gradients from all peers and sums them, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from ..cast.kernels.launch import blocks, launch
from ..cast.operands import Quantized
from ..recipe import BLOCK

_TILES_PER_PROGRAM = 16


@triton.jit(do_not_specialize=["position"])
def decode_and_sum_kernel(
    data, data_stride, scale, scale_stride, own, own_stride, out, out_stride, position, factor, rows, columns,
    PEERS: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(columns, TILES * TILE)
    row = (tl.program_id(0) // across).to(tl.int64)
    tiles = ((tl.program_id(0) % across).to(tl.int64) * TILES + tl.arange(0, TILES))[:, None]
    column = tiles * TILE + tl.arange(0, TILE)[None, :]
    inside = column < columns
    total = tl.load(own + row * own_stride + column, inside, other=0.0).to(tl.float32)
    for peer in range(PEERS):
        if peer != position:
            part = peer * rows + row
            values = tl.load(data + part * data_stride + column, inside, other=0.0).to(tl.float32)
            total += values * tl.load(scale + part * scale_stride + tiles, tiles * TILE < columns, other=0.0)
    tl.store(out + row * out_stride + column, (total * factor).to(out.dtype.element_ty), inside)


def decode_and_sum(parts: Quantized, own: Tensor, position: int, factor: float, out: Tensor) -> None:
    rows, columns = own.shape
    matrices = [each for matrix in (parts.data, parts.scale, own, out) for each in (matrix, matrix.stride(0))]
    launch(
        decode_and_sum_kernel,
        rows * blocks(columns, _TILES_PER_PROGRAM * BLOCK),
        *(*matrices, position, factor, rows, columns),
        writes=[out],
        PEERS=parts.data.shape[0] // rows,
        TILES=_TILES_PER_PROGRAM,
        TILE=BLOCK,
    )
