"""A linear layer's three matrix products in FP8, on one rank's tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .caster import Caster
from .matmul import matmul, right_operand, without_autocast
from .operands import Gated, Quantized, Source, Target, as_matrix, rounded
from .quantize import quantize_transposed, row_major
from .tensor import Float8Tensor, matrix_of, plain
from .torch_internals import is_being_traced, with_shape


class LinearProducts(torch.autograd.Function):
    """`input @ weight.T + bias` in `dtype`. Any of input, weight and gradient may arrive already in FP8."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cast_weight: Float8Tensor | None,
        caster: Caster,
        dtype: torch.dtype,
        adds_bias: bool,
    ) -> Tensor:
        weight_source = matrix_of(weight if cast_weight is None else cast_weight)
        x = _fp8(matrix_of(input), dtype, caster.input)
        w = _fp8(weight_source, dtype, caster.weight)
        output = matmul(x, w, dtype, bias if adds_bias else None, caster.recipe.fast_accum)

        needs_input_grad, needs_weight_grad = ctx.needs_input_grad[:2]
        kept_input: tuple[Tensor | None, Tensor | None] = (None, None)
        origin = input.origin if isinstance(input, Float8Tensor) else None
        if needs_weight_grad and caster.recipe.high_precision_weight_grad:
            kept_input = plain(input), None
        elif needs_weight_grad:
            kept_input = (x.data, x.scale) if origin is None else (origin.data, origin.scale)
        # A high-precision weight is cast again in backward: keeping its bytes would cost memory,
        # and backward needs them transposed anyway.
        kept_weight = weight_source if isinstance(weight_source, Tensor) else w.data
        ctx.save_for_backward(*kept_input, *((kept_weight, w.scale) if needs_input_grad else (None, None)))
        ctx.caster, ctx.dtype, ctx.weight_dtype = caster, dtype, weight.dtype
        ctx.input_shape, ctx.input_tile, ctx.weight_tile = input.shape, x.tile, w.tile
        ctx.recomputes_input = origin is not None
        return with_shape(output, (*input.shape[:-1], weight.shape[0]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_data, x_scale, weight, w_scale = ctx.saved_tensors
        caster: Caster = ctx.caster
        w_t = x_t = for_input = for_weight = grad_input = grad_weight = grad_bias = None
        if weight is not None:
            w_t, fold = right_operand(_transposed_weight(ctx, weight, w_scale))
            for_input = caster.gradient_target(fold)
        if x_scale is not None:
            x_t, fold = right_operand(_transposed_input(ctx, x_data, x_scale))
            for_weight = caster.gradient_target(fold)
        g, g_t = caster.gradient(matrix_of(grad), for_input, for_weight)

        if g and w_t:
            if weight.itemsize == 1 and is_being_traced(weight) and w_t.data.stride(1) != 1:
                w_t = w_t._replace(data=_transposed_after(w_t.data.t(), g.scale))
            grad_input = with_shape(matmul(g, w_t, ctx.dtype), ctx.input_shape)
        if g_t and x_t:
            grad_weight = matmul(g_t, x_t, ctx.weight_dtype)
        elif x_data is not None:
            with without_autocast(grad.device):
                grad_weight = as_matrix(plain(grad)).t().mm(as_matrix(x_data).to(grad.dtype))
        if ctx.needs_input_grad[2]:
            grad_bias = column_sums(grad)
        return grad_input, grad_weight, grad_bias, None, None, None, None

    @staticmethod
    def produced(output: Tensor) -> bool:
        return hasattr(output.grad_fn, "weight_tile")


class CastInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, caster: Caster, dtype: torch.dtype) -> Tensor:
        return Float8Tensor.from_matrix(caster.input(rounded(as_matrix(input), dtype)), input.shape, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad, None, None


class CastGradient(torch.autograd.Function):
    """Passes a layer's output on, and its gradient back in FP8."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, bias: Tensor | None, caster: Caster) -> Tensor:
        ctx.caster = caster
        # Unlike a view, this may be changed in place afterwards.
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        matrix, _ = ctx.caster.gradient(matrix_of(grad), ctx.caster.gradient_target(), None)
        cast = Float8Tensor.from_matrix(matrix, grad.shape, grad.dtype)
        # The layer will sum the FP8 gradient for its bias. This adds what the cast took away.
        rounding = column_sums(grad) - column_sums(cast) if ctx.needs_input_grad[1] else None
        return cast, rounding, None


# A compiler would transpose in forward and keep the copy, which FSDP cannot free. Waiting for a tensor
# that only backward has prevents that.
@torch.library.custom_op("fp8dist::transposed_after", mutates_args=())
def _transposed_after(data: Tensor, awaited: Tensor) -> Tensor:
    flipped = row_major(data.t())
    return flipped.clone() if flipped.data_ptr() == data.data_ptr() else flipped


_transposed_after.register_fake(lambda data, awaited: data.new_empty(data.shape[::-1]))


def column_sums(grad: Tensor) -> Tensor:
    return as_matrix(plain(grad)).sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))


def _fp8(source: Tensor | Quantized, dtype: torch.dtype, cast: Callable[[Source], Quantized]) -> Quantized:
    if isinstance(source, Tensor):
        return cast(rounded(source, dtype))
    # A view can leave FP8 scales that change along the summed axis.
    return cast(source) if source.tile[1] == 1 else source


def _transposed_input(ctx: Any, data: Tensor, scale: Tensor) -> Quantized:
    if ctx.recomputes_input:
        cast = ctx.caster.recipe.input
        return quantize_transposed(Gated(data, scale), Target(cast.dtype, cast.tile))
    return Quantized(data, scale, ctx.input_tile).t()


def _transposed_weight(ctx: Any, weight: Tensor, scale: Tensor) -> Quantized:
    kept = Quantized(weight, scale, ctx.weight_tile).t()
    if weight.itemsize == 1:
        return kept
    source: Source = rounded(weight, ctx.dtype)
    return quantize_transposed(
        source, Target(ctx.caster.recipe.weight.dtype, kept.tile, kept.scale, may_saturate=False)
    )
