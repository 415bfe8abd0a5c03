"""Cross-entropy and its gradients for one slice of the vocabulary, a chunk of tokens at a time."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.grad_norm import stack_from_ranks
from ..hardware import uses_kernels
from ..matmul import matmul, right_operand
from ..operands import Quantized, Target
from ..quantize import quantize, quantize_both_ways, row_major
from ..recipe import E5M2, Cast, Recipe
from ..torch_internals import assert_on_device

IGNORE_INDEX = -100

# Each chunk rounds the weight gradient once. Past this many, it is summed in fp32.
_MOST_CHUNKS_IN_BF16 = 8


def log_sum_exp(logits: Tensor) -> Tensor:
    """For each row of a contiguous matrix, in at least fp32."""
    if uses_kernels(logits):
        from ..kernels import cross_entropy

        return cross_entropy.log_sum_exp(logits)
    return logits.to(_precise(logits.dtype)).logsumexp(1)


def into_gradient(logits: Tensor, log_totals: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
    """Overwrites `logits` with softmax minus one-hot. A target outside the columns is another rank's."""
    if uses_kernels(logits):
        from ..kernels import cross_entropy

        return cross_entropy.into_gradient(logits, log_totals, targets, counted)
    gradient = logits.to(log_totals.dtype).sub_(log_totals[:, None]).exp_()
    if logits.shape[1]:
        column, is_here = _locate(targets, logits.shape[1])
        gradient.scatter_add_(1, column, -is_here.to(gradient.dtype))
    return logits.copy_(gradient.masked_fill_(~counted[:, None], 0))


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _locate(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    nearest = targets.clamp(0, columns - 1)
    return nearest[:, None], (nearest == targets)[:, None]


def _target_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """Zero where the target is not among these columns."""
    if not logits.shape[1]:
        return logits.new_zeros(len(logits))
    column, is_here = _locate(targets, logits.shape[1])
    return torch.where(is_here, logits.gather(1, column), 0)[:, 0]


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    else:
        total += a @ b


class _Products:
    """The head's three matrix products. `backward` continues the last `logits`."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def logits(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden @ self.weight.t()

    def backward(self, grad: Tensor, hidden_grad: Tensor | None, weight_grad: Tensor | None) -> None:
        """Fills `hidden_grad`, and adds to `weight_grad`."""
        if hidden_grad is not None:
            torch.mm(grad, self.weight, out=hidden_grad)
        if weight_grad is not None:
            _add_product(weight_grad, grad.t(), self.hidden)


class _Float8Products:
    """The same in FP8. The weight is cast and transposed once for all chunks."""

    def __init__(self, weight: Tensor, recipe: Recipe, needs_hidden_grad: bool) -> None:
        self.recipe = recipe
        self.weight = quantize(weight, _target(recipe.weight))
        if needs_hidden_grad:
            flipped, self.weight_fold = right_operand(self.weight.t())
            self.flipped_weight = Quantized(row_major(flipped.data), flipped.scale, flipped.tile)

    def logits(self, hidden: Tensor) -> Tensor:
        self.hidden, self.cast_hidden = hidden, quantize(hidden, _target(self.recipe.input))
        logits = matmul(self.cast_hidden, self.weight, hidden.dtype, fast_accum=self.recipe.fast_accum)
        return logits.contiguous()

    def backward(self, grad: Tensor, hidden_grad: Tensor | None, weight_grad: Tensor | None) -> None:
        cast, for_hidden, for_weight = self.recipe.grad_output, None, None
        if cast.tile[1] is None:
            # Beside the target's -1, e4m3 would flush a large vocabulary's whole tail to zero.
            cast = Cast(E5M2, cast.tile)
        if hidden_grad is not None:
            for_hidden = _target(cast, self.weight_fold)
        if weight_grad is not None and self.recipe.high_precision_weight_grad:
            _add_product(weight_grad, grad.t(), self.hidden)
        elif weight_grad is not None:
            flipped_hidden, hidden_fold = right_operand(self.cast_hidden.t())
            for_weight = _target(cast, hidden_fold)
        straight, flipped = quantize_both_ways(grad, for_hidden, for_weight)
        if straight and hidden_grad is not None:
            hidden_grad.copy_(matmul(straight, self.flipped_weight, grad.dtype))
        if flipped and weight_grad is not None:
            weight_grad += matmul(flipped, flipped_hidden, grad.dtype)


def _target(cast: Cast, fold: Tensor | None = None) -> Target:
    return Target(cast.dtype, cast.tile, fold=fold)


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    first_token: int,
    vocab_size: int,
    chunk_tokens: int,
    needs_hidden_grad: bool,
    needs_weight_grad: bool,
    recipe: Recipe | None,
    group: dist.ProcessGroup | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of the tokens' losses, and its gradients for `hidden` and `weight` (empty unless needed).

    `weight` holds the vocabulary from `first_token` on, and the other ranks of `group` hold the rest.
    The gradients are taken now, while the logits exist, so that no product is computed twice.
    """
    counted = targets != IGNORE_INDEX
    assert_on_device(
        (((targets >= 0) & (targets < vocab_size)) | ~counted).all(),
        f"CrossEntropyHead: a target is out of range: expected 0 to {vocab_size - 1}, or {IGNORE_INDEX}",
    )
    targets, counted = (targets - first_token).contiguous(), counted.contiguous()
    tokens = len(hidden)
    few_chunks = math.ceil(tokens / chunk_tokens) <= _MOST_CHUNKS_IN_BF16
    losses = hidden.new_empty(tokens, dtype=_precise(hidden.dtype))
    hidden_grad = hidden.new_empty(hidden.shape if needs_hidden_grad else 0)
    weight_grad = weight.new_zeros(
        weight.shape if needs_weight_grad else 0, dtype=weight.dtype if few_chunks else losses.dtype
    )
    products = (
        _Float8Products(weight, recipe, needs_hidden_grad) if recipe and len(weight) else _Products(weight)
    )
    for start in range(0, tokens, chunk_tokens):
        rows = slice(start, start + chunk_tokens)
        logits = products.logits(hidden[rows])
        log_totals, at_targets = log_sum_exp(logits), _target_logits(logits, targets[rows])
        if group is not None:
            parts = stack_from_ranks(torch.stack([log_totals, at_targets.to(log_totals.dtype)]), group)
            log_totals, at_targets = parts[:, 0].logsumexp(0), parts[:, 1].sum(0)
        torch.sub(log_totals, at_targets, out=losses[rows])
        if needs_hidden_grad or needs_weight_grad:
            products.backward(
                into_gradient(logits, log_totals, targets[rows], counted[rows]),
                hidden_grad[rows] if needs_hidden_grad else None,
                weight_grad if needs_weight_grad else None,
            )
        del logits  # before the next chunk's are allocated
    return torch.where(counted, losses, 0).sum(), hidden_grad, weight_grad.to(weight.dtype)
