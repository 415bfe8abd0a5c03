"""An output head fused with cross-entropy, so that the full logits never exist."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._torch.dtensors import from_local, to_local, waited
from ..._torch.internals import fsdp_unit_of, process_group_named, sharded_parameters
from ...gemm.matmul import autocast_dtype, without_autocast
from ...recipe import E4M3, E5M2, Recipe, recipe_name, resolve_recipe
from . import chunks
from .chunks import IGNORE_INDEX, aligned, summed_loss, times, weight_gradient
from .softmax import precise


class CrossEntropyHead(nn.Module):
    """`F.cross_entropy(F.linear(hidden, weight), targets)`, holding the logits of `chunk_tokens` at most.

    With a weight that is a DTensor of `Shard(0)`, each rank computes its own part of the vocabulary, and
    all must pass the same targets. A `recipe` runs the two gradients' products in FP8, but not the logits'.
    """

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        chunk_tokens: int = 4096,
        recipe: str | Recipe | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(dim, vocab_size, chunk_tokens) < 1:
            raise ValueError(f"sizes must be positive, got {dim=}, {vocab_size=}, {chunk_tokens=}")
        self.chunk_tokens = chunk_tokens
        self._not_a_shard: int | None = None
        self.recipe = None if recipe is None else resolve_recipe(recipe)
        self.weight = nn.Parameter(torch.empty(vocab_size, dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1])  # as nn.Linear
        nn.init.uniform_(self.weight, -bound, bound)

    def _holds_fsdp_shard(self) -> bool:
        """Such a shard looks like a part of the vocabulary, but the other ranks have other tokens."""
        if not isinstance(self.weight, DTensor) or self._not_a_shard == id(self.weight):
            return False
        unit = fsdp_unit_of(self)
        if unit is not None and any(p.parameter is self.weight for p in sharded_parameters(unit)):
            return True
        self._not_a_shard = id(self.weight)
        return False

    def extra_repr(self) -> str:
        vocab_size, dim = self.weight.shape
        recipe = self.recipe and recipe_name(self.recipe)
        return f"dim={dim}, vocab_size={vocab_size}, chunk_tokens={self.chunk_tokens}, recipe={recipe}"

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """The mean loss in fp32 over targets other than -100; or, with no targets, the logits."""
        vocab_size, dim = self.weight.shape
        if hidden.shape[-1:] != (dim,):
            raise ValueError(f"expected hidden states of width {dim}, got shape {tuple(hidden.shape)}")
        if targets is not None and targets.shape != hidden.shape[:-1]:
            raise ValueError(
                f"expected targets of shape {tuple(hidden.shape[:-1])}, got {tuple(targets.shape)}"
            )
        if targets is not None and targets.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"targets must be int64 or int32 token ids, got {targets.dtype}")

        if not torch.compiler.is_compiling() and self._holds_fsdp_shard():
            raise TypeError(
                "the head's weight is an FSDP shard: call the module that was passed to fully_shard"
            )
        mesh = self.weight.device_mesh if _splits_vocabulary(self.weight) else None  # type: ignore[attr-defined]
        if mesh is None:
            whole_hidden, weight, first_token = _whole(hidden), _whole(self.weight), 0
        else:
            assert isinstance(self.weight, DTensor)
            spread = (
                hidden
                if isinstance(hidden, DTensor)
                else from_local(hidden, mesh, [Replicate()], hidden.shape)
            )
            # Each rank's gradient covers only its part of the vocabulary; backward sums them.
            whole_hidden = to_local(spread.redistribute(mesh, [Replicate()]), [Partial()])
            weight = to_local(self.weight)
            first_token = mesh.get_local_rank() * math.ceil(vocab_size / mesh.size())

        if targets is None:
            logits = F.linear(whole_hidden, weight)
            if mesh is None:
                return logits
            split = from_local(logits, mesh, [Shard(logits.dim() - 1)], (*hidden.shape[:-1], vocab_size))
            return split if isinstance(hidden, DTensor) else _whole(split)

        dtype = autocast_dtype(weight.device)
        if dtype is None and hidden.dtype != weight.dtype:
            raise TypeError(f"hidden states are {hidden.dtype}, but the head's weight is {weight.dtype}")
        dtype = dtype or weight.dtype
        if dtype == torch.float16:  # unscaled sums over many tokens would overflow it
            dtype = torch.float32
        return _MeanLoss.apply(
            whole_hidden.reshape(-1, dim).to(dtype),
            weight.to(dtype),
            _whole(targets).reshape(-1).long(),
            torch.is_grad_enabled(),
            first_token,
            vocab_size,
            self.chunk_tokens,
            self.recipe,
            mesh.get_group().group_name if mesh is not None and mesh.size() > 1 else "",
        )


def _splits_vocabulary(weight: Tensor) -> bool:
    if not isinstance(weight, DTensor) or all(placement.is_replicate() for placement in weight.placements):
        return False
    if weight.placements != (Shard(0),):
        raise ValueError(
            f"the head's weight must be replicated, or Shard(0) on a 1-D mesh; got {weight.placements}"
        )
    return True


def _whole(tensor: Tensor) -> Tensor:
    return waited(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)


def _summed_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    needs_hidden_grad: bool,
    needs_weight_grad: bool,
    leaves_product: bool,
    hidden_grad_in_fp8: bool,
    weight_grad_in_fp8: bool,
    first_token: int,
    vocab_size: int,
    chunk_tokens: int,
    group_name: str,
) -> list[Tensor]:
    with without_autocast(hidden.device):
        return summed_loss(
            hidden,
            weight,
            targets,
            first_token=first_token,
            vocab_size=vocab_size,
            chunk_tokens=chunk_tokens,
            needs_hidden_grad=needs_hidden_grad,
            needs_weight_grad=needs_weight_grad,
            hidden_grad_in_fp8=hidden_grad_in_fp8,
            weight_grad_in_fp8=weight_grad_in_fp8,
            leaves_product=leaves_product,
            group=process_group_named(group_name) if group_name else None,
        )


# Opaque to a compiler, which could otherwise keep every chunk's logits for backward.
_summed_loss_operator = torch.library.custom_op("fp8dist::summed_loss", _summed_loss, mutates_args=())


@_summed_loss_operator.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    needs_hidden_grad: bool,
    needs_weight_grad: bool,
    leaves_product: bool,
    *_: Any,
) -> list[Tensor]:
    loss = hidden.new_empty((), dtype=precise(hidden.dtype))
    hidden_grad = hidden.new_empty(hidden.shape if needs_hidden_grad else 0)
    if not leaves_product:
        return [loss, hidden_grad, weight.new_empty(weight.shape if needs_weight_grad else 0)]
    (vocabulary, dim), tokens = weight.shape, aligned(hidden.shape[0])
    return [
        loss,
        hidden_grad,
        weight.new_empty((vocabulary, tokens), dtype=E5M2),
        hidden.new_empty((dim, tokens), dtype=E4M3),
        hidden.new_empty((1, 1), dtype=torch.float32),
    ]


class _MeanLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        grad_enabled: bool,
        first_token: int,
        vocab_size: int,
        chunk_tokens: int,
        recipe: Recipe | None,
        group_name: str,
    ) -> Tensor:
        for_hidden, for_weight = grad_enabled and hidden.requires_grad, grad_enabled and weight.requires_grad
        weight_grad_in_fp8 = for_weight and recipe is not None and not recipe.high_precision_weight_grad
        # In backward, the product's scale applies the loss's gradient, which saves a pass over the result.
        # A graph for any number of tokens cannot know that one product is enough.
        tokens = hidden.shape[0]
        leaves_product = (
            weight_grad_in_fp8
            and statically_known_true(tokens > 0)
            and statically_known_true(tokens <= chunks.CHUNKS_PER_PRODUCT * chunk_tokens)
        )
        compute = _summed_loss_operator if torch.compiler.is_compiling() else _summed_loss
        total, *gradients = compute(
            hidden,
            weight,
            targets,
            for_hidden,
            for_weight,
            leaves_product,
            for_hidden and recipe is not None,
            weight_grad_in_fp8,
            first_token,
            vocab_size,
            chunk_tokens,
            group_name,
        )
        count = (targets != IGNORE_INDEX).sum()
        ctx.needed, ctx.dtype = (for_hidden, for_weight), weight.dtype
        ctx.save_for_backward(count, *gradients)
        return total / count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        count, hidden_grad, *weight_parts = ctx.saved_tensors
        # A factor with dimensions keeps its precision; a scalar tensor would be rounded to bf16 first.
        factor = (grad / count.clamp(min=1)).reshape(1, 1)
        return (
            times(hidden_grad, factor) if ctx.needed[0] else None,
            weight_gradient(weight_parts, factor, ctx.dtype) if ctx.needed[1] else None,
            *[None] * 7,
        )
