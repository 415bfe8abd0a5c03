"""Casts to FP8 and back, through the kernels where they run and the reference elsewhere."""

import torch
from torch import Tensor

from . import reference
from .hardware import uses_kernels
from .operands import Quantized, Source, Target, stored
from .recipe import WHOLE, Tile


def quantize(source: Source, target: Target, out: Tensor | None = None) -> Quantized:
    """Casts `source`. `out`, a matrix with unit column stride, receives the bytes."""
    if isinstance(source, Quantized) and out is None and source.data.stride(1) != 1:
        return quantize_transposed(source.t(), target)
    result, _ = quantize_both_ways(source, target, None, out)
    assert result is not None
    return result


def quantize_transposed(source: Source, target: Target) -> Quantized:
    _, result = quantize_both_ways(source, None, target)
    assert result is not None
    return result


def quantize_both_ways(
    source: Source, straight: Target | None, flipped: Target | None, out: Tensor | None = None
) -> tuple[Quantized | None, Quantized | None]:
    """Casts `source` and its transpose together. A side with no target gives None."""
    if isinstance(source, Quantized) and out is None:
        if straight and _already_meets(source, straight):
            return source, quantize_both_ways(source, None, flipped)[1]
        if flipped and _already_meets(source.t(), flipped):
            return quantize_both_ways(source, straight, None)[0], source.t()
    if straight is None and flipped is None:
        return None, None
    if uses_kernels(stored(source)):
        from .kernels import cast

        return cast.quantize(source, straight, flipped, out)

    matrix = reference.values(source)
    result = straight and reference.quantize(matrix, straight)
    if result and out is not None:
        result = result._replace(data=out.copy_(result.data))
    if result and straight and flipped and _same_bytes_both_ways(straight, flipped):
        return result, result.t()
    return result, flipped and reference.quantize(matrix.t(), flipped)


def tile_amax(source: Source, tile: Tile) -> Tensor:
    if uses_kernels(stored(source)):
        from .kernels import cast

        return cast.tile_amax(source, tile)
    return reference.tile_amax(reference.values(source), tile)


def materialize(source: Source, dtype: torch.dtype) -> Tensor:
    """Writes out a producer's result in high precision."""
    if uses_kernels(stored(source)):
        from .kernels import cast

        return cast.materialize(source, dtype)
    return reference.values(source).to(dtype)


def dequantize(quantized: Quantized, dtype: torch.dtype) -> Tensor:
    values = reference.values(quantized)
    if dtype.itemsize < 4:
        # The largest values of a 16-bit type round up past its range.
        values = values.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype)


def row_major(data: Tensor) -> Tensor:
    """Contiguous FP8 bytes."""
    if data.stride(0) == 1 and not data.is_contiguous() and uses_kernels(data):
        from .kernels import cast

        return cast.transposed(data.t())
    return data.contiguous()


def _already_meets(source: Quantized, target: Target) -> bool:
    same_layout = source.tile == target.tile and source.data.dtype == target.dtype
    return same_layout and target.fold is None and target.scale is None


def _same_bytes_both_ways(straight: Target, flipped: Target) -> bool:
    unfolded = straight.fold is None and flipped.fold is None
    return unfolded and straight.tile == flipped.tile == WHOLE and straight.scale is flipped.scale
