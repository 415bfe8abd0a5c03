"""The autograd functions of a layer that is called by itself, and of the casts in its hooks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.internals import is_being_traced, with_shape
from ..cast.opaque import NO_SECOND_DERIVATIVE, own_kernels
from ..cast.operands import as_matrix, rounded
from ..cast.quantize import column_sums
from ..cast.records import put_tensors, take_tensors
from ..tensor import Float8Tensor, matrix_of
from . import passes
from .caster import Caster
from .passes import Backward, Linear


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable` raises only if the second pass reaches its node, and otherwise leaves zeros."""

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        return backward(ctx, *grads)

    return checked


def save_record(ctx: Any, record: Any, inputs: Sequence[Tensor | None]) -> None:
    """Also saves each DTensor that one of `inputs` came from, if the record holds its memory."""
    ctx.outline = take_tensors(record, tensors := list[Tensor]())
    shards = [each for each in inputs if hasattr(each, "dtensor") and not isinstance(each, Float8Tensor)]
    if shards and not is_being_traced(shards[0]):  # type: ignore[arg-type]
        kept = {tensor.untyped_storage() for tensor in tensors}
        tensors += [each.dtensor for each in shards if each.untyped_storage() in kept]  # type: ignore[union-attr]
    ctx.save_for_backward(*tensors)


def saved_record(ctx: Any) -> Any:
    return put_tensors(ctx.outline, ctx.saved_tensors)


class LinearProducts(torch.autograd.Function):
    """`input @ weight.T + bias`. Any of input, weight and gradient may arrive already in FP8."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: Linear) -> Tensor:
        origin = input.origin if isinstance(input, Float8Tensor) else None
        output, saved = passes.forward(layer, matrix_of(input), ctx.needs_input_grad, origin)
        assert isinstance(output, Tensor)
        save_record(ctx, saved, (input, weight))
        ctx.layer_input_shape = input.shape
        return with_shape(output, (*input.shape[:-1], weight.shape[0]))

    @staticmethod
    @first_order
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
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        with own_kernels():
            matrix = ctx.caster.gradient(matrix_of(grad), ctx.caster.gradient_target(), None).straight
        cast, rounding = Float8Tensor.from_matrix(matrix, grad.shape, grad.dtype), None
        if ctx.needs_input_grad[1]:
            # The layer will sum the FP8 gradient for its bias. This adds what the cast took away.
            rounding = column_sums(matrix_of(grad)) - column_sums(matrix)
        return cast, rounding, None
