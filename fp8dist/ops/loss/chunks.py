"""Cross-entropy and its gradients for one slice of the vocabulary, a chunk of tokens at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.collectives import process_group_named
from ..._torch.internals import assert_on_device
from ...cast.operands import FOLD_GAIN, Quantized, Target
from ...cast.quantize import quantize_transposed, row_major
from ...gemm.layout import padded, round_up
from ...layers import products
from ...recipe import E4M3, E5M2, WHOLE
from .softmax import (
    STRAIGHT_GAIN,
    Softmax,
    cast_gradient,
    finish_hidden_gradient,
    into_gradient,
    losses_and_softmax,
    precise,
)

IGNORE_INDEX = -100

# An FP8 product cannot add to its result, so one product takes the gradients of this many chunks.
CHUNKS_PER_PRODUCT = 4
# Each product rounds the weight gradient once. Past this many, it is summed in fp32.
_MOST_PRODUCTS_IN_BF16 = 8
# Takes a probability of 1 to the largest power of two in e5m2.
_FLIPPED_GAIN = 2.0**15


class Settings(NamedTuple):
    first_token: int
    vocab_size: int
    chunk_tokens: int
    hidden_grad_in_fp8: bool
    weight_grad_in_fp8: bool
    # The name of the group that splits the vocabulary, if one does.
    group: str


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    needs: list[bool],
    leaves_product: bool,
    settings: Settings,
) -> list[Tensor]:
    """The summed loss, its gradient for `hidden`, then what `weight_gradient` takes, if needed.

    `weight` holds the vocabulary from `first_token` on, and the other ranks of `group` hold the rest.
    The gradients are taken now, while the logits exist, so that no product is computed twice. If one FP8
    product covers all tokens, `leaves_product` returns its operands in place of its result.
    """
    (first_token, vocab_size, chunk_tokens, *_), (needs_hidden_grad, needs_weight_grad) = settings, needs
    hidden_grad_in_fp8 = needs_hidden_grad and settings.hidden_grad_in_fp8
    weight_grad_in_fp8 = needs_weight_grad and settings.weight_grad_in_fp8
    group = process_group_named(settings.group) if settings.group else None
    counted = targets != IGNORE_INDEX
    assert_on_device(
        (((targets >= 0) & (targets < vocab_size)) | ~counted).all(),
        f"CrossEntropyHead: a target is out of range: expected 0 to {vocab_size - 1}, or {IGNORE_INDEX}",
    )
    tokens, columns = len(hidden), len(weight)
    targets = (targets - first_token).contiguous()
    # Another rank's target must not land on a padding column.
    targets = targets.where(targets < columns, -1)
    if hidden_grad_in_fp8 or weight_grad_in_fp8:
        # For FP8 products, and for 16-byte loads and stores.
        hidden, targets, counted = (
            padded(t, round_up(tokens)).contiguous() for t in (hidden, targets, counted)
        )
        weight, chunk_tokens = padded(weight, round_up(columns)).contiguous(), round_up(chunk_tokens)
    if not columns:
        weight = padded(weight, 16)  # a maximum needs something to look at

    losses = hidden.new_empty(len(hidden), dtype=precise(hidden.dtype))
    hidden_grad = hidden.new_empty(hidden.shape if needs_hidden_grad else 0)
    float8_hidden = _Float8HiddenGradient(weight) if hidden_grad_in_fp8 else None
    plain_hidden = needs_hidden_grad and not hidden_grad_in_fp8
    plain_weight = needs_weight_grad and not weight_grad_in_fp8
    # The tokens of one product for the weight gradient.
    span = chunk_tokens * (CHUNKS_PER_PRODUCT if weight_grad_in_fp8 else 1)
    weight_grad = _Sum(weight, terms=math.ceil(len(hidden) / span))
    operands: list[Tensor] = []

    def run_chunk(rows: slice, float8_weight: _Float8WeightGradient | None) -> None:
        logits = hidden[rows] @ weight.t()
        if len(weight) > columns:
            logits[:, columns:] = -math.inf
        losses[rows], softmax = losses_and_softmax(logits, targets[rows], counted[rows], group)
        straight = torch.empty_like(logits, dtype=E4M3) if float8_hidden else None
        flipped, gain = float8_weight.next_chunk(softmax) if float8_weight else (None, None)
        if float8_hidden or float8_weight:
            cast_gradient(logits, softmax, straight, flipped, gain)
        if plain_hidden or plain_weight:
            into_gradient(logits, softmax)
        if float8_hidden and straight is not None:
            float8_hidden.write(straight, softmax, hidden_grad[rows])
        if plain_hidden:
            torch.mm(logits, weight, out=hidden_grad[rows])
        if plain_weight:
            weight_grad.add_product(logits.t(), hidden[rows])

    for first in range(0, len(hidden), span):
        spanned = hidden[first : first + span]
        float8_weight = _Float8WeightGradient(spanned, len(weight)) if weight_grad_in_fp8 else None
        for start in range(first, first + len(spanned), chunk_tokens):
            run_chunk(slice(start, start + chunk_tokens), float8_weight)
        if float8_weight and leaves_product:
            operands = float8_weight.operands()
        elif float8_weight:
            weight_grad.add(weight_gradient(float8_weight.operands(), losses.new_ones(1, 1), weight.dtype))
        del float8_weight  # before the next is allocated

    if not needs_weight_grad:
        return [losses.sum(), hidden_grad[:tokens], weight.new_empty(0)]
    by_vocabulary, *others = operands or [weight_grad.result()]
    return [losses.sum(), hidden_grad[:tokens], by_vocabulary[:columns], *others]


def weight_gradient(parts: Sequence[Tensor], factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`factor`, of shape (1, 1), times the gradient: given whole, or as the operands of its FP8 product."""
    if len(parts) == 1:
        return times(parts[0], factor)
    gradient, hidden, hidden_scale = parts
    scale = factor.float() * (1 / (_FLIPPED_GAIN * FOLD_GAIN))
    return products.weight_gradient(
        Quantized(gradient, scale, WHOLE), Quantized(hidden, hidden_scale, WHOLE), dtype
    )


def times(matrix: Tensor, factor: Tensor) -> Tensor:
    return torch.mul(matrix, factor, out=torch.empty_like(matrix))


class _Float8HiddenGradient:
    """gradient [tokens, vocabulary] @ weight [vocabulary, dim]. The weight is cast once for all chunks."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        flipped = quantize_transposed(weight, Target(E4M3, WHOLE))
        self.flipped_weight = flipped._replace(data=row_major(flipped.data))
        self.scale = flipped.scale.new_full((1, 1), 1 / STRAIGHT_GAIN)

    def write(self, straight: Tensor, softmax: Softmax, out: Tensor) -> None:
        product = products.input_gradient(
            Quantized(straight, self.scale, WHOLE), self.flipped_weight, out.dtype
        )
        assert isinstance(product, Tensor)
        finish_hidden_gradient(product, self.weight, softmax, out)


class _Float8WeightGradient:
    """Collects the operands of gradient.T [vocabulary, tokens] @ hidden [tokens, dim].

    A rare word's row is tiny throughout, and Adam magnifies it, so the gradient needs e5m2's range. Its
    two mantissa bits are too few for the target's entry, the largest. So each token's gradient is divided
    by that entry's mantissa, which leaves a power of two, and its hidden state is multiplied by it.
    """

    def __init__(self, hidden: Tensor, vocabulary: int) -> None:
        self.hidden = hidden
        self.gradient = hidden.new_empty((vocabulary, len(hidden)), dtype=E5M2)
        self.mantissas: list[Tensor] = []

    def next_chunk(self, softmax: Softmax) -> tuple[Tensor, Tensor]:
        """Where the chunk's transposed gradient goes, and each token's gain."""
        start = sum(map(len, self.mantissas))
        # From 0.5 to 1, or zero. frexp would split 1 into 0.5 and a 2 that does not fit.
        mantissa = torch.frexp(softmax.rest.float().clamp(max=1 - 2**-24)).mantissa
        self.mantissas.append(mantissa)
        return self.gradient[:, start : start + len(mantissa)], _FLIPPED_GAIN / mantissa.clamp(min=0.5)

    def operands(self) -> list[Tensor]:
        hidden = quantize_transposed(self.hidden, Target(E4M3, WHOLE, fold=torch.cat(self.mantissas)))
        return [self.gradient, row_major(hidden.data), hidden.scale]


class _Sum:
    """Of matrices like `like`. The first term becomes the total, so nothing is filled with zeros."""

    def __init__(self, like: Tensor, terms: int) -> None:
        self.like = like
        self.dtype = like.dtype if terms <= _MOST_PRODUCTS_IN_BF16 else precise(like.dtype)
        self.total: Tensor | None = None

    def add(self, term: Tensor) -> None:
        self.total = term.to(self.dtype) if self.total is None else self.total.add_(term)

    def add_product(self, a: Tensor, b: Tensor) -> None:
        if self.total is not None and self.total.dtype == a.dtype:
            self.total.addmm_(a, b)
        else:
            self.add(a @ b)

    def result(self) -> Tensor:
        return torch.zeros_like(self.like) if self.total is None else self.total.to(self.like.dtype)
