"""Casts to FP8 and back, through the kernels where they run and the reference elsewhere."""

from typing import Any

import torch
from torch import Tensor

from .._torch.internals import is_being_traced
from ..recipe import ROW, ROW_BLOCK, WHOLE, Tile
from . import definition, tiles
from .hardware import uses_kernels
from .opaque import is_left_to_compiler, launching_after, opaque, own_kernels
from .operands import Casts, Quantized, Source, Target, is_producer, stored


def quantize(source: Source, target: Target, out: Tensor | None = None) -> Quantized:
    """Casts `source`. `out`, a matrix with unit column stride, receives the bytes."""
    if isinstance(source, Quantized) and out is None and source.data.stride(1) != 1:
        return quantize_transposed(source.t(), target)
    result = casts_of(source, target, None, out).straight
    assert result is not None
    return result


def quantize_transposed(source: Source, target: Target) -> Quantized:
    result = casts_of(source, None, target).flipped
    assert result is not None
    return result


def casts_of(
    source: Source, straight: Target | None, flipped: Target | None, out: Tensor | None = None
) -> Casts:
    """Casts `source` and its transpose together. A side with no target gives None."""
    if isinstance(source, Quantized) and out is None:
        if straight and _already_meets(source, straight):
            return Casts(source, casts_of(source, None, flipped).flipped)
        if flipped and _already_meets(source.t(), flipped):
            return Casts(casts_of(source, straight, None).straight, source.t())
    if straight is None and flipped is None:
        return Casts(None, None)
    if straight and not flipped and _is_current_and_whole(straight) and is_producer(source):
        return _through_rows(source, straight)
    if uses_kernels(stored(source)):
        from .kernels import cast

        return cast.quantize(source, straight, flipped, out)
    return _by_definition(source, straight, flipped, out)


def tile_amax(source: Source, tile: Tile) -> Tensor:
    if tile != (1, 1) and uses_kernels(stored(source)):
        from .kernels import cast

        return cast.tile_amax(source, tile)
    return tiles.tile_amax(definition.values(source), tile)


def materialize(source: Source, dtype: torch.dtype) -> tuple[Tensor, tuple[Any, ...]]:
    """Writes `source` out in high precision. Also gives its by-products."""
    if isinstance(source, Tensor):
        return source.to(dtype), ()
    if uses_kernels(stored(source)):
        from .kernels import cast

        (data, _), _, byproducts = cast.casting_pass(
            source, Target(dtype, ROW_BLOCK), None, (None, None), None
        )
        return data, byproducts
    return _written_by_definition(source, dtype)


def column_sums(source: Source) -> Tensor:
    """In at least fp32."""
    if is_producer(source) and uses_kernels(stored(source)):
        from .kernels import sums

        source = sums.partial_column_sums(source.again(()))
    matrix = source if isinstance(source, Tensor) else definition.values(source)
    return matrix.sum(0, dtype=torch.promote_types(matrix.dtype, torch.float32))


def dequantize(quantized: Quantized, dtype: torch.dtype) -> Tensor:
    values = definition.values(quantized)
    if dtype.itemsize < 4:
        # The largest values of a 16-bit type round up past its range.
        values = tiles.saturate_(values, torch.finfo(dtype).max)
    return values.to(dtype)


def row_major(data: Tensor) -> Tensor:
    """Contiguous FP8 bytes. A compiler is never left to transpose them.

    Inductor would do it in one kernel with whatever the model computes nearby. With a relu or a clamp among
    that, Triton 3.8 can write garbage; and in a reduction over rows the store is not coalesced.
    """
    if data.is_contiguous():
        return data
    if data.stride(0) != 1 or not is_left_to_compiler(data):
        return _copied(data)
    # A compiler saves for backward whatever an operator reads there. With a conversion between the two,
    # which changes no bit, it is still free to compute the bytes again.
    codes = data.view(torch.int8).to(torch.uint8)
    # Waiting for nothing, layers with one input share one copy.
    with own_kernels(), launching_after(None):
        return _copied(codes).view(data.dtype)


@opaque
def _copied(data: Tensor) -> Tensor:
    if data.stride(0) == 1 and uses_kernels(data):
        from .kernels import cast

        return cast.transposed(data.t())
    return data.contiguous()


def _through_rows(source: Source, target: Target) -> Casts:
    """One scale for a producer's whole matrix: shifting its rows' bytes costs less than producing twice."""
    rows, _, byproducts = casts_of(source, target._replace(tile=ROW), None)
    assert rows is not None
    scale = definition.normal_scale(tiles.tile_amax(rows.scale, WHOLE))
    return Casts(quantize(rows, Target(target.dtype, WHOLE, scale, may_saturate=False)), None, byproducts)


@opaque
def _by_definition(
    source: Source, straight: Target | None, flipped: Target | None, out: Tensor | None
) -> Casts:
    # A compiler gets a 16-bit matrix as it is: it may write out what several steps read.
    stays_narrow = isinstance(source, Tensor) and source.itemsize == 2 and is_being_traced(source)
    matrix: Any = source if stays_narrow else definition.values(source)
    byproducts = _byproducts(source)
    result = straight and definition.quantize(matrix, straight)
    if result and out is not None:
        result = result._replace(data=out.copy_(result.data))
    if result and straight and flipped and _same_bytes_both_ways(straight, flipped):
        return Casts(result, result.t(), byproducts)
    if result and flipped and flipped.from_straight:
        matrix = definition.values(result)
    return Casts(result, flipped and definition.quantize(matrix.t(), flipped), byproducts)


@opaque
def _written_by_definition(source: Source, dtype: torch.dtype) -> tuple[Tensor, tuple[Any, ...]]:
    return definition.values(source).to(dtype), _byproducts(source)


def _byproducts(source: Source) -> tuple[Any, ...]:
    return source.byproducts() if is_producer(source) else ()


def _is_current_and_whole(target: Target) -> bool:
    return target.tile == WHOLE and target.scale is None and target.fold is None and target.observed is None


def _already_meets(source: Quantized, target: Target) -> bool:
    same_layout = source.tile == target.tile and source.data.dtype == target.dtype
    return same_layout and target.fold is None and target.scale is None


def _same_bytes_both_ways(straight: Target, flipped: Target) -> bool:
    unfolded = straight.fold is None and flipped.fold is None
    return unfolded and straight.tile == flipped.tile == WHOLE and straight.scale is flipped.scale
