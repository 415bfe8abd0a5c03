"""From the operands' tiles and the device's architecture to the call, and the scale layout that it takes."""

import functools
import warnings
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .._torch.internals import scaled_mm
from ..cast import definition
from ..cast.hardware import Architecture, architecture, why_emulated, without_autocast
from ..cast.operands import Quantized
from ..recipe import BLOCK, ROW, ROW_BLOCK, SQUARE_BLOCK, WHOLE
from .layout import aligned, cropped, padded, scales_by_row

Scaling = Literal["tensor", "row", "block"]
# `a @ b.T + bias` in a dtype, perhaps with fast accumulation.
Call = Callable[[Quantized, Quantized, torch.dtype, Tensor | None, bool], Tensor]


def scaled_after_summing(
    a: Quantized,
    b: Quantized,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast: bool,
    widest: torch.dtype = torch.float32,
) -> Tensor:
    """Two single scales, or a column for `a` and a row for `b`: one call cannot mix the two kinds."""
    left, right, a_scale, b_scale = aligned(a.data, 1), aligned(b.data, 16), a.scale, b.scale
    if a.tile != WHOLE or b.tile != WHOLE:
        a_scale = scales_by_row(a, ROW, left).contiguous().view(-1, 1)
        b_scale = scales_by_row(b, ROW, right).contiguous().view(1, -1)
    # The hardware adds a bias only to 16-bit results.
    fused, out_dtype = None, dtype if dtype.itemsize == 2 else widest
    if bias is not None and dtype.itemsize == 2:
        fused, bias = padded(bias.to(dtype), right.shape[0]).contiguous(), None
    product = scaled_mm(left, right.t(), a_scale, b_scale, fused, out_dtype=out_dtype, use_fast_accum=fast)
    return cropped(product, a, b, dtype, bias)


def scaled_by_blocks(a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, _: bool) -> Tensor:
    """cuBLAS wants a multiple of 4 rows here, and refuses fast accumulation."""
    left, right = aligned(a.data, 4), aligned(b.data, 16)
    # 128 x 128 scales are read in rows of a multiple of four, which `_scaled_mm` cannot pad.
    squares = b.tile == SQUARE_BLOCK and b.scale.shape[1] % 4 == 0
    scales = scales_by_row(a, ROW_BLOCK, left), b.scale if squares else scales_by_row(b, ROW_BLOCK, right)
    product = _blockwise_operator(
        left, right, *scales, squares, dtype if dtype.itemsize == 2 else torch.float32
    )
    return cropped(product, a, b, dtype, bias)


def emulated(a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, _: bool) -> Tensor:
    left, right = definition.values(a), definition.values(b).t()
    with without_autocast(left.device):
        product = left.mm(right) if bias is None else torch.addmm(bias.to(dtype).float(), left, right)
    return product if dtype == torch.float32 else product.to(dtype)


CALLS: dict[tuple[Scaling, Architecture], Call] = {
    ("tensor", "hopper"): scaled_after_summing,
    ("row", "hopper"): scaled_after_summing,
    ("block", "hopper"): scaled_by_blocks,
    ("tensor", "other"): scaled_after_summing,
    # PyTorch's own kernel, which is slower than cuBLAS and writes 16 bits.
    ("row", "other"): functools.partial(scaled_after_summing, widest=torch.bfloat16),
    ("block", "other"): emulated,
    ("tensor", "none"): emulated,
    ("row", "none"): emulated,
    ("block", "none"): emulated,
}


def call_for(a: Quantized, b: Quantized) -> Call:
    by_row: Scaling = "tensor" if a.tile == b.tile == WHOLE else "row"
    call = CALLS["block" if BLOCK in (a.tile[1], b.tile[1]) else by_row, architecture(a.data.device)]
    if call is emulated and not a.data.is_cpu:
        _warn_once(a.data.device)
    return call


def has_slow_row_scales(device: torch.device) -> bool:
    return architecture(device) != "hopper"


@functools.cache
def _warn_once(device: torch.device) -> None:
    reason = why_emulated(device) or "blockwise scales need compute capability 9.0 and CUDA 12.9"
    warnings.warn(
        f"fp8dist emulates FP8 matrix products, which is slower than not using FP8: {reason}", stacklevel=2
    )


def _blockwise(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, b_has_squares: bool, dtype: torch.dtype
) -> Tensor:
    # 1 x 128 scales run fastest along the unsummed axis, 128 x 128 scales along the summed one.
    b_scale = b_scale.contiguous().t() if b_has_squares else b_scale.t().contiguous()
    return scaled_mm(
        a.contiguous(), b.contiguous().t(), a_scale.t().contiguous().t(), b_scale, out_dtype=dtype
    )


# An operator of its own, so that a compiler cannot change the strides by which PyTorch tells scalings apart.
_blockwise_operator = torch.library.custom_op("fp8dist::blockwise_product", _blockwise, mutates_args=())
_blockwise_operator.register_fake(_blockwise)
