"""One layer's forward and backward pass on one rank: what is cast, what is saved, and what is cast again."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.internals import is_being_traced
from ..cast.hardware import autocast_dtype, why_emulated, without_autocast
from ..cast.opaque import launching_after, own_kernels
from ..cast.operands import Quantized, Source, Target, Unscaled, is_producer, rounded, stored
from ..cast.quantize import column_sums, dequantize, materialize, quantize_transposed, row_major
from ..gemm.matmul import fold_of, right_operand
from ..recipe import BLOCK, E4M3, ROW, ROW_BLOCK, WHOLE
from ..tensor import matrix_of
from . import products
from .caster import Caster


def compute_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which `nn.Linear` would use such a tensor."""
    if dtype == torch.float64 or not dtype.is_floating_point:
        return dtype
    return autocast_dtype(device) or dtype


class Linear(NamedTuple):
    """A layer as one call sees it."""

    weight: Tensor
    bias: Tensor | None
    caster: Caster
    adds_bias: bool = True

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.weight.dtype, self.weight.device)

    def check(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        """Refuses an input that `nn.Linear` would refuse."""
        weight = self.weight
        if shape[-1:] != weight.shape[1:]:
            raise RuntimeError(f"expected an input with {weight.shape[1]} features, got shape {tuple(shape)}")
        if compute_dtype(dtype, device) != self.dtype or device != weight.device:
            raise RuntimeError(
                f"expected input and weight to have the same dtype and device, got {dtype} on "
                f"{device} and {weight.dtype} on {weight.device}"
            )


class _Recast(NamedTuple):
    """An operand that backward casts from what is kept anyway. The target is for its transpose."""

    source: Source
    target: Target


class Saved(NamedTuple):
    """What backward needs. An operand is None if the gradient that reads it is not wanted."""

    input: Tensor | Quantized | _Recast | None
    weight: Quantized | _Recast | None
    caster: Caster
    dtype: torch.dtype
    weight_dtype: torch.dtype
    needs_bias_grad: bool


def forward(
    layer: Linear,
    input: Tensor | Quantized,
    needs_grads: tuple[bool, ...],
    origin: Source | None = None,
    for_kernel: bool = False,
) -> tuple[Tensor | Unscaled, Saved]:
    """`needs_grads` is for input, weight and bias. `origin` gives the input's values again in backward."""
    caster, dtype = layer.caster, layer.dtype
    weight = matrix_of(layer.weight)
    x = input if _is_ready(input) else caster.input(_source(input, dtype))[0]
    w = weight if _is_ready(weight) else caster.weight(_source(weight, dtype))
    assert isinstance(x, Quantized)
    assert isinstance(w, Quantized)
    bias = layer.bias if layer.adds_bias else None
    output = products.output(x, w, bias, dtype, caster.recipe.fast_accum, for_kernel)

    kept_input: Tensor | Quantized | _Recast | None = None
    if needs_grads[1] and caster.recipe.high_precision_weight_grad:
        kept_input = input if isinstance(input, Tensor) else dequantize(input, dtype)
    elif needs_grads[1] and origin is not None:
        # Scales along the rows are the forward's. Blocks across them get their own.
        kept_input = _Recast(
            _source(origin, dtype),
            Target(x.data.dtype, ROW_BLOCK) if BLOCK in x.tile else _as_before(x, True),
        )
    elif needs_grads[1]:
        kept_input = x
    # Keeping a high-precision weight's bytes would cost memory, and backward needs them transposed anyway.
    kept_weight = _Recast(rounded(weight, dtype), _as_before(w, False)) if isinstance(weight, Tensor) else w
    saved = kept_input, kept_weight if needs_grads[0] else None
    return output, Saved(
        *saved, caster.in_flight() if any(needs_grads) else caster, dtype, layer.weight.dtype, needs_grads[2]
    )


class Backward:
    """One layer's backward pass: `take` the output's gradient, and then ask for the others.

    The gradient is cast twice, with the other operand's row scales folded in. With `casts_once`, a rowwise
    gradient's transposed cast is made from its FP8 bytes, which reads less. Those bytes then take no fold,
    as it would flush the columns of small weights: the weight moves to its largest scale instead.
    """

    def __init__(self, saved: Saved, casts_once: bool = False) -> None:
        self.saved, caster, self.weight = saved, saved.caster, saved.weight
        input = None if isinstance(saved.input, Tensor) else saved.input
        self.targets = [
            operand and caster.gradient_target(_fold(operand)) for operand in (self.weight, input)
        ]
        straight, flipped = self.targets
        if casts_once and self.weight and straight and flipped and straight.tile == ROW:
            self.targets = [caster.gradient_target(), flipped._replace(from_straight=True)]
            if straight.fold is not None:
                whole = Target(E4M3, WHOLE, straight.fold.amax().view(1, 1), may_saturate=False)
                self.weight = _Recast(
                    self.weight.source if isinstance(self.weight, _Recast) else self.weight, whole
                )

    @property
    def targets_for_producer(self) -> list[Target | None]:
        """The casts whose first pass the gradient's producer may make itself."""
        saved, caster = self.saved, self.saved.caster
        reads_values = saved.needs_bias_grad or isinstance(saved.input, Tensor) or caster.probe is not None
        return [None, None] if reads_values or caster.history is not None else self.targets

    @property
    def recast_input(self) -> Target | None:
        """How the transposed input is cast, if it was not kept."""
        return self.saved.input.target if isinstance(self.saved.input, _Recast) else None

    def take(self, grad: Source) -> tuple[Any, ...]:
        """Casts the gradient for both products, and returns its by-products."""
        saved, early_byproducts = self.saved, None
        self.grad_bias = column_sums(grad) if saved.needs_bias_grad else None
        if isinstance(saved.input, Tensor) and isinstance(grad, Quantized):
            self.precise = dequantize(grad, saved.dtype)
        elif isinstance(saved.input, Tensor):
            self.precise, early_byproducts = materialize(grad, saved.dtype)
            grad = self.precise
        with own_kernels() if self._gains_nothing_by_fusion(grad) else nullcontext():
            self.grad, self.flipped_grad, byproducts = saved.caster.gradient(grad, *self.targets)
        return byproducts if early_byproducts is None else early_byproducts

    def input_gradient(self, for_kernel: bool = False) -> Tensor | Unscaled | None:
        grad, self.grad, weight = self.grad, None, self.weight
        if grad is None or weight is None:
            return None
        # A compiler would transpose in forward and keep the copy, which FSDP cannot free.
        with launching_after(grad.scale), own_kernels():
            w_t = _transposed(weight)
            if isinstance(weight, Quantized) and is_being_traced(weight.data):
                w_t = w_t._replace(data=row_major(w_t.data))
        return products.input_gradient(grad, w_t, self.saved.dtype, for_kernel)

    def parameter_gradients(self, flipped_input: Quantized | None = None) -> tuple[Tensor | None, ...]:
        """Of weight and bias. `flipped_input` is the cast that `recast_input` describes, if already made."""
        saved, grad_weight = self.saved, None
        grad, self.flipped_grad = self.flipped_grad, None
        if isinstance(saved.input, Tensor):
            with without_autocast(saved.input.device):
                grad_weight = self.precise.t().mm(saved.input.to(self.precise.dtype))
        elif saved.input is not None and grad is not None:
            with launching_after(grad.scale):
                x_t = _transposed(saved.input) if flipped_input is None else right_operand(flipped_input)[0]
                grad_weight = products.weight_gradient(grad, x_t, saved.weight_dtype)
        return grad_weight, self.grad_bias

    def _gains_nothing_by_fusion(self, grad: Source) -> bool:
        """A gradient wider than the input comes from an activation, which a compiler fuses with the casts.

        Any other is nearly always in memory. Casting it twice takes Inductor three passes, and us two.
        """
        straight, flipped = self.targets
        if not (_is_compiled_for_hardware(grad) and straight and flipped and straight.tile != WHOLE):
            return False
        out_features, in_features = stored(self.saved.weight).shape
        return out_features <= in_features


def _is_compiled_for_hardware(operand: Source) -> bool:
    return is_being_traced(stored(operand)) and why_emulated(stored(operand).device) is None


def _is_ready(operand: Tensor | Quantized) -> bool:
    # A view can leave FP8 scales that change along the summed axis.
    return isinstance(operand, Quantized) and operand.tile[1] != 1


def _source(operand: Source, dtype: torch.dtype) -> Source:
    return rounded(operand, dtype) if isinstance(operand, Tensor) else operand


def _as_before(cast: Quantized, may_saturate: bool) -> Target:
    return Target(cast.data.dtype, cast.tile[::-1], cast.scale.t(), may_saturate=may_saturate)


def _fold(operand: Quantized | _Recast) -> Tensor | None:
    if isinstance(operand, Quantized):
        return fold_of(operand.scale, operand.tile[::-1])
    return None if operand.target.scale is None else fold_of(operand.target.scale, operand.target.tile)


def _transposed(operand: Quantized | _Recast) -> Quantized:
    if isinstance(operand, Quantized):
        return right_operand(operand.t())[0]
    with own_kernels() if is_producer(operand.source) else nullcontext():
        return right_operand(quantize_transposed(*operand))[0]
