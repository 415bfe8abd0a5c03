"""Pads operands and scales to the sizes that the hardware takes, and crops its result."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cast.operands import Quantized
from ..cast.quantize import row_major
from ..cast.tiles import refine_scale
from ..recipe import Tile


def round_up(size: int, multiple: int = 16) -> int:
    return size if size % multiple == 0 else (size + multiple - 1) // multiple * multiple


def padded(tensor: Tensor, *sizes: int, value: float = 0) -> Tensor:
    """`tensor` with its leading dimensions lengthened to `sizes`."""
    if tensor.shape[: len(sizes)] == sizes:
        return tensor
    ends = [n for have, want in zip(tensor.shape, sizes, strict=False) for n in (want - have, 0)]
    return F.pad(tensor, [0, 0] * (tensor.dim() - len(sizes)) + ends[::-1], value=value)


def aligned(data: Tensor, row_multiple: int) -> Tensor:
    """Row-major bytes, with a multiple of 16 along the summed axis."""
    data = row_major(data)
    sizes = round_up(data.shape[0], row_multiple), round_up(data.shape[1])
    if data.shape != sizes:
        return padded(data.view(torch.uint8), *sizes).view(data.dtype)
    if data.stride(0) != sizes[1] or data.storage_offset() % 16:
        # A single row counts as contiguous whatever its stride, and a slice can start anywhere.
        return data.clone(memory_format=torch.contiguous_format)
    return data


def scales_by_row(operand: Quantized, tile: Tile, padded_data: Tensor) -> Tensor:
    scale = operand.scale
    if operand.tile != tile:
        scale = refine_scale(scale, operand.tile, operand.data.shape, tile)
    return padded(scale, padded_data.shape[0], value=1)


def cropped(product: Tensor, a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    rows, columns = a.data.shape[0], b.data.shape[0]
    if product.shape != (rows, columns):
        product = product[:rows, :columns].contiguous()
    return product.to(dtype) if bias is None else product.to(dtype) + bias.to(dtype)
