"""The loss as one autograd function, and as one operator to a compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._torch.internals import is_being_traced
from ...cast.hardware import without_autocast
from ...cast.opaque import graph_node, launching_after, opaque, own_kernels
from ...gemm.layout import round_up
from ...layers.autograd import first_order
from ...recipe import E4M3, E5M2
from . import chunks
from .softmax import precise


@graph_node
def loss(hidden: Tensor, weight: Tensor, targets: Tensor, count: Tensor, *settings: Any) -> Tensor:
    """The summed loss over `count`. `settings` are the fields of `Settings`."""
    needs = [torch.is_grad_enabled() and each.requires_grad for each in (hidden, weight)]
    return _Loss.apply(hidden, weight, targets, count, needs, chunks.Settings(*settings))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        count: Tensor,
        needs: list[bool],
        settings: chunks.Settings,
    ) -> Tensor:
        # In backward, the product's scale applies the loss's gradient, which saves a pass over the result.
        # A graph for any number of tokens cannot know that one product is enough.
        tokens, most = hidden.shape[0], chunks.CHUNKS_PER_PRODUCT * settings.chunk_tokens
        is_one_product = statically_known_true(tokens > 0) and statically_known_true(tokens <= most)
        leaves_product = needs[1] and settings.weight_grad_in_fp8 and is_one_product
        compute = _operator if is_being_traced(hidden) else _summed_loss
        total, *gradients = compute(hidden, weight, targets, needs, leaves_product, *settings)
        ctx.needs, ctx.dtype = needs, weight.dtype
        ctx.save_for_backward(count, *gradients)
        return total / count

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, hidden_grad, *weight_parts = ctx.saved_tensors
        with own_kernels(), launching_after(grad):
            factor = _factor(grad, count)
        return (
            chunks.times(hidden_grad, factor) if ctx.needs[0] else None,
            chunks.weight_gradient(weight_parts, factor, ctx.dtype) if ctx.needs[1] else None,
            *[None] * 4,
        )


@opaque
def _factor(grad: Tensor, count: Tensor) -> Tensor:
    # A factor with dimensions keeps its precision; a scalar tensor would be rounded to bf16 first.
    return (grad / count.clamp(min=1)).reshape(1, 1)


def _summed_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, needs: list[bool], leaves_product: bool, *settings: Any
) -> list[Tensor]:
    with without_autocast(hidden.device):
        return chunks.summed_loss(hidden, weight, targets, needs, leaves_product, chunks.Settings(*settings))


# Opaque to a compiler, which could otherwise keep every chunk's logits for backward.
_operator = torch.library.custom_op(
    "fp8dist::summed_loss",
    _summed_loss,
    mutates_args=(),
    schema="(Tensor hidden, Tensor weight, Tensor targets, bool[] needs, bool leaves_product, SymInt first, "
    "SymInt vocabulary, SymInt chunk, bool hidden_in_fp8, bool weight_in_fp8, str group) -> Tensor[]",
)


@_operator.register_fake
def _(
    hidden: Tensor, weight: Tensor, targets: Tensor, needs: list[bool], leaves_product: bool, *_: Any
) -> list[Tensor]:
    results = [
        hidden.new_empty((), dtype=precise(hidden.dtype)),
        hidden.new_empty(hidden.shape if needs[0] else 0),
    ]
    if not leaves_product:
        return [*results, weight.new_empty(weight.shape if needs[1] else 0)]
    (vocabulary, dim), tokens = weight.shape, round_up(hidden.shape[0])
    operands = weight.new_empty((vocabulary, tokens), dtype=E5M2), hidden.new_empty((dim, tokens), dtype=E4M3)
    return [*results, *operands, hidden.new_empty((1, 1), dtype=torch.float32)]
