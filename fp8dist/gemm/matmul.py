"""The scaled matrix product `a @ b.T`: both operands have the summed axis as their columns.

The hardware applies scales after summing, or after each 128 terms. So a scale may change from row to
row, or every 128 columns, but not from column to column. `right_operand` mends those that do.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch.internals import has_unknown_size
from ..cast.hardware import uses_kernels
from ..cast.opaque import opaque, own_kernels
from ..cast.operands import FOLD_GAIN, Quantized, Target, Unscaled
from ..cast.quantize import quantize
from ..recipe import BLOCK, E4M3, ROW, ROW_BLOCK, WHOLE, Tile
from .table import call_for, emulated, has_slow_row_scales


def fold_of(scale: Tensor, tile: Tile) -> Tensor | None:
    """Of a right operand's scales, those that the left operand's cast must fold in."""
    return scale.reshape(-1) if tile == (None, 1) else None


def right_operand(b: Quantized) -> tuple[Quantized, Tensor | None]:
    """`b` as `matmul` takes it, and any scales that the left operand's cast must fold in."""
    if (fold := fold_of(b.scale, b.tile)) is not None:
        return Quantized(b.data, b.scale.new_full((1, 1), 1 / FOLD_GAIN), WHOLE), fold
    if b.tile[1] == 1:
        # Between power-of-two scales this only shifts exponents.
        return quantize(b, Target(b.data.dtype, ROW_BLOCK)), None
    return b, None


def matmul_any_tiles(a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    b, fold = right_operand(b)
    if fold is not None or a.tile[1] == 1:
        a = quantize(a, Target(a.data.dtype, ROW_BLOCK if BLOCK in a.tile else ROW, fold=fold))
    return matmul(a, b, dtype, bias)


def matmul(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None = None, fast_accum: bool = False
) -> Tensor:
    """`a @ b.T + bias` in `dtype`."""
    if type(a.data) is not Tensor and (has_unknown_size(a.data) or has_unknown_size(b.data)):
        with own_kernels():
            return _once_sizes_are_known(a, b, dtype, bias, fast_accum)
    is_empty = a.data.numel() == 0 or b.data.numel() == 0
    call = emulated if is_empty or b.data.dtype != E4M3 else call_for(a, b)
    return call(a, b, dtype, bias, fast_accum)


@opaque
def _once_sizes_are_known(a: Quantized, b: Quantized, dtype: torch.dtype, *options: Any) -> Tensor:
    """The call and its padding depend on the sizes."""
    if has_unknown_size(a.data) or has_unknown_size(b.data):
        return a.data.new_empty((a.data.shape[0], b.data.shape[0]), dtype=dtype)
    return matmul(a, b, dtype, *options)


def matmul_for_kernel(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None = None, fast_accum: bool = False
) -> Tensor | Unscaled:
    """`matmul` for a result that only a kernel of ours reads, which can apply row scales for nothing.

    That spares a slow product where cuBLAS has no rowwise one. Powers of two change no bit of a bf16 or fp32
    mantissa, while fp16 would overflow, and a bias would be added at the wrong size.
    """
    device, is_rowwise = a.data.device, a.tile == ROW and b.tile in (ROW, WHOLE)
    can_wait = is_rowwise and bias is None and dtype in (torch.bfloat16, torch.float32)
    if not can_wait or not has_slow_row_scales(device) or not uses_kernels(a.data):
        return matmul(a, b, dtype, bias, fast_accum)
    one = a.scale.new_ones((1, 1))
    right = Quantized(b.data, one, WHOLE) if b.tile == ROW else b
    product = matmul(Quantized(a.data, one, WHOLE), right, dtype, None, fast_accum)
    return Unscaled(
        product, a.scale.contiguous(), b.scale.contiguous().view(1, -1) if b.tile == ROW else None
    )
