"""The scaled matrix product `a @ b.T`: both operands have the summed axis as their columns.

The hardware applies scales after summing, or after each 128 terms. So a scale may change from row to
row, or every 128 columns, but not from column to column. `right_operand` mends those that do.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.internals import scaled_mm
from ..cast import definition
from ..cast.hardware import has_hopper_cublas, multiplies_fp8, uses_kernels
from ..cast.operands import FOLD_GAIN, Quantized, Target, Unscaled
from ..cast.quantize import quantize, row_major
from ..recipe import BLOCK, E4M3, ROW, ROW_BLOCK, SQUARE_BLOCK, WHOLE, Tile

# Of the summed axis and of the result's columns.
_ALIGNMENT = 16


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
    blockwise = BLOCK in (a.tile[1], b.tile[1])
    is_empty = a.data.numel() == 0 or b.data.numel() == 0
    if is_empty or b.data.dtype != E4M3 or not multiplies_fp8(a.data.device, blockwise):
        return _emulate(a, b, dtype, bias)

    rows, columns = a.data.shape[0], b.data.shape[0]
    # cuBLAS wants a multiple of 4 rows under blockwise scales.
    a_data, b_data = _aligned(a.data, 4 if blockwise else 1), _aligned(b.data, _ALIGNMENT)
    product_dtype = dtype if dtype.itemsize <= 4 else torch.float32
    # The hardware adds a bias only to 16-bit results.
    fuses_bias = bias is not None and not blockwise and dtype.itemsize == 2
    if blockwise:
        # 128 x 128 scales are read in rows of a multiple of four, which `_scaled_mm` cannot pad.
        keeps_squares = b.tile == SQUARE_BLOCK and b.scale.shape[1] % 4 == 0
        a_scale = _scales(a, ROW_BLOCK, a_data)
        b_scale = b.scale if keeps_squares else _scales(b, ROW_BLOCK, b_data)
        product = _blockwise_product(a_data, b_data, a_scale, b_scale, keeps_squares, product_dtype)
    else:
        a_scale, b_scale = a.scale, b.scale
        if a.tile != WHOLE or b.tile != WHOLE:
            a_scale = _scales(a, ROW, a_data).contiguous().view(-1, 1)
            b_scale = _scales(b, ROW, b_data).contiguous().view(1, -1)
            if product_dtype == torch.float32 and not has_hopper_cublas(a_data.device):
                product_dtype = torch.bfloat16
        fused = (
            _pad(bias.to(dtype), b_data.shape[0]).contiguous() if bias is not None and fuses_bias else None
        )
        product = scaled_mm(
            a_data, b_data.t(), a_scale, b_scale, fused, out_dtype=product_dtype, use_fast_accum=fast_accum
        )
    if product.shape != (rows, columns):
        product = product[:rows, :columns].contiguous()
    product = product.to(dtype)
    return product if bias is None or fuses_bias else product + bias.to(dtype)


def matmul_for_kernel(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None = None, fast_accum: bool = False
) -> Tensor | Unscaled:
    """`matmul` for a result that only a kernel of ours reads, which can apply row scales for nothing.

    That spares a slow product where cuBLAS has no rowwise one. Powers of two change no bit of a bf16 or fp32
    mantissa, while fp16 would overflow, and a bias would be added at the wrong size.
    """
    device, is_rowwise = a.data.device, a.tile == ROW and b.tile in (ROW, WHOLE)
    can_wait = is_rowwise and bias is None and dtype in (torch.bfloat16, torch.float32)
    if not can_wait or has_hopper_cublas(device) or not uses_kernels(a.data):
        return matmul(a, b, dtype, bias, fast_accum)
    one = a.scale.new_ones((1, 1))
    right = Quantized(b.data, one, WHOLE) if b.tile == ROW else b
    product = matmul(Quantized(a.data, one, WHOLE), right, dtype, None, fast_accum)
    return Unscaled(
        product, a.scale.contiguous(), b.scale.contiguous().view(1, -1) if b.tile == ROW else None
    )


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def _emulate(a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    left, right = definition.values(a), definition.values(b).t()
    with without_autocast(left.device):
        product = left.mm(right) if bias is None else torch.addmm(bias.to(dtype).float(), left, right)
    return product if dtype == torch.float32 else product.to(dtype)


def _pad(tensor: Tensor, *sizes: int, value: float = 0) -> Tensor:
    if tensor.shape == sizes:
        return tensor
    ends = [n for have, want in zip(tensor.shape, sizes, strict=True) for n in (want - have, 0)]
    return F.pad(tensor, ends[::-1], value=value)


def _round_up(size: int, multiple: int) -> int:
    return size if size % multiple == 0 else (size + multiple - 1) // multiple * multiple


def _aligned(data: Tensor, row_multiple: int) -> Tensor:
    """Row-major bytes, padded with zeros to the sizes that the hardware takes."""
    data = row_major(data)
    sizes = _round_up(data.shape[0], row_multiple), _round_up(data.shape[1], _ALIGNMENT)
    if data.shape != sizes:
        return _pad(data.view(torch.uint8), *sizes).view(data.dtype)
    if data.stride(0) != sizes[1] or data.storage_offset() % _ALIGNMENT:
        # A single row counts as contiguous whatever its stride, and a slice can start anywhere.
        return data.clone(memory_format=torch.contiguous_format)
    return data


def _scales(operand: Quantized, tile: Tile, padded_data: Tensor) -> Tensor:
    """The scales of `operand` for each row of its padded bytes."""
    scale = operand.scale
    if operand.tile != tile:
        scale = definition.refine_scale(scale, operand.tile, operand.data.shape, tile)
    return _pad(scale, padded_data.shape[0], scale.shape[1], value=1)


# An operator of its own, so that a compiler cannot change the strides by which PyTorch tells scalings apart.
@torch.library.custom_op("fp8dist::blockwise_product", mutates_args=())
def _blockwise_product(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, b_has_squares: bool, dtype: torch.dtype
) -> Tensor:
    return _call_blockwise(a, b, a_scale, b_scale, b_has_squares, dtype)


@_blockwise_product.register_fake
def _call_blockwise(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, b_has_squares: bool, dtype: torch.dtype
) -> Tensor:
    # 1 x 128 scales run fastest along the unsummed axis, 128 x 128 scales along the summed one.
    b_scale = b_scale.contiguous().t() if b_has_squares else b_scale.t().contiguous()
    return scaled_mm(
        a.contiguous(), b.contiguous().t(), a_scale.t().contiguous().t(), b_scale, out_dtype=dtype
    )
