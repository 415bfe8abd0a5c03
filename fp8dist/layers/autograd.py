"""The autograd functions of a layer that is called by itself, and of the casts in its hooks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._torch.internals import with_shape
from ..cast.opaque import own_kernels
from ..cast.operands import as_matrix, rounded
from ..cast.quantize import column_sums
from ..cast.records import put_tensors, take_tensors
from ..tensor import Float8Tensor, matrix_of
from . import products
from .caster import Caster
from .products import Backward, Linear


def save_record(ctx: Any, record: Any) -> None:
    ctx.outline = take_tensors(record, tensors := list[Tensor]())
    ctx.save_for_backward(*tensors)


def saved_record(ctx: Any) -> Any:
    return put_tensors(ctx.outline, ctx.saved_tensors)


class LinearProducts(torch.autograd.Function):
    """`input @ weight.T + bias`. Any of input, weight and gradient may arrive already in FP8."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: Linear) -> Tensor:
        origin = input.origin if isinstance(input, Float8Tensor) else None
        output, saved = products.forward(layer, matrix_of(input), ctx.needs_input_grad, origin)
        assert isinstance(output, Tensor)
        save_record(ctx, saved)
        ctx.layer_input_shape = input.shape
        return with_shape(output, (*input.shape[:-1], weight.shape[0]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward = Backward(saved_record(ctx))
        backward.take(matrix_of(grad))
        grad_input = backward.input_gradient()
        shaped = with_shape(grad_input, ctx.layer_input_shape) if isinstance(grad_input, Tensor) else None
        return shaped, *backward.parameter_gradients(), None

    @staticmethod
    def produced(output: Tensor) -> bool:
        return hasattr(output.grad_fn, "layer_input_shape")


class CastInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, caster: Caster, dtype: torch.dtype) -> Tensor:
        matrix, _ = caster.input(rounded(as_matrix(input), dtype))
        return Float8Tensor.from_matrix(matrix, input.shape, dtype)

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
        with own_kernels():
            matrix = ctx.caster.gradient(matrix_of(grad), ctx.caster.gradient_target(), None).straight
        cast, rounding = Float8Tensor.from_matrix(matrix, grad.shape, grad.dtype), None
        if ctx.needs_input_grad[1]:
            # The layer will sum the FP8 gradient for its bias. This adds what the cast took away.
            rounding = column_sums(matrix_of(grad)) - column_sums(matrix)
        return cast, rounding, None
