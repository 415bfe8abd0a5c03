"""The cast, in plain PyTorch. CPUs run this, a compiler sees this, and the kernels must equal it."""

import torch
from torch import Tensor

from .._torch.internals import has_unknown_size, is_being_traced
from ..recipe import E4M3, E5M2, WHOLE
from . import shortcuts
from .operands import FOLD_GAIN, Quantized, Rounded, Source, Target
from .tiles import EXPONENT_BITS, saturate_, tile_amax, times_tiles, zero_or_nan

FP8_MAX = {E4M3: 448.0, E5M2: 57344.0}
FP32_MAX, SMALLEST_SCALE = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny
_SMALLEST_SCALE_BITS = 0x00800000
# Both formats end at 1.75 times a power of two. Adding this carries a larger mantissa into the exponent.
CARRY_PAST_MAX = 0x1FFFFF
_SCALE_CONSTANTS = {
    d: shortcuts.Constants(1.75 / n, CARRY_PAST_MAX, EXPONENT_BITS) for d, n in FP8_MAX.items()
}


def quantize(matrix: Tensor, target: Target) -> Quantized:
    """Fold, measure, divide by the scale, and round to FP8."""
    if target.observed is not None:
        torch.maximum(target.observed, tile_amax(matrix, WHOLE), out=target.observed)
    measured, is_traced, scale = matrix, is_being_traced(matrix), target.scale
    if target.fold is not None:
        gain = target.fold * FOLD_GAIN
        matrix = matrix * gain
        # Inductor may write a product with two readers to memory, in fp32. So each gets its own.
        measured = measured.abs() * gain if is_traced else matrix
    if scale is None:
        scale = scale_for(tile_amax(measured, target.tile), target.dtype, target.power_of_two)
    scaled = times_tiles(matrix, scale.reciprocal(), target.tile)
    if target.scale is not None and target.may_saturate:
        # Saturating would hide an inf, so it becomes NaN.
        scaled = saturate_(scaled, FP8_MAX[target.dtype]).sub_(zero_or_nan(matrix))
    data = scaled.to(target.dtype)
    if is_traced and not has_unknown_size(data) and data.is_contiguous():
        # Changes nothing, but has Inductor write the bytes once, and not once for each layer that reads them.
        data = data.as_strided(data.shape, data.stride())
    return Quantized(data, scale, target.tile)


def scale_for(amax: Tensor, dtype: torch.dtype, power_of_two: bool = True) -> Tensor:
    """The smallest scale under which `amax` fits `dtype`; inf for inf, so that the result is not finite."""
    if not power_of_two:
        return normal_scale(amax * (1 / FP8_MAX[dtype]))
    shrink, carry, exponent = _SCALE_CONSTANTS[dtype].beside(amax)
    bits = (amax * shrink).view(torch.int32) + carry
    return (bits & exponent).clamp_min_(_SMALLEST_SCALE_BITS).view(torch.float32)


def normal_scale(scale: Tensor) -> Tensor:
    return scale.view(torch.int32).clamp_min(_SMALLEST_SCALE_BITS).view(torch.float32)


def values(source: Source) -> Tensor:
    """The matrix that `source` stands for, in fp32. The largest floats would round up to 2 ** 128."""
    if isinstance(source, Tensor):
        return source if source.dtype == torch.float32 else source.float()
    if isinstance(source, Quantized):
        data, scale, tile = source
        if tile == WHOLE and shortcuts.suits_a_table(data):
            return shortcuts.look_up(saturate_(shortcuts.E4M3_VALUES * scale[0], FP32_MAX), data)
        return saturate_(times_tiles(shortcuts.decode(data), scale, tile, in_place=True), FP32_MAX)
    return source.data.to(source.dtype).float() if isinstance(source, Rounded) else source.values()
