"""An output head fused with cross-entropy, so that the full logits never exist."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._torch import fsdp
from ..._torch.dtensors import from_local, to_local, waited
from ...cast.hardware import autocast_dtype
from ...recipe import Recipe, recipe_name, resolve_recipe
from .autograd import loss
from .chunks import IGNORE_INDEX, Settings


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
        unit = fsdp.unit_of(self)
        if unit is not None and any(p.parameter is self.weight for p in fsdp.sharded_parameters(unit)):
            return True
        self._not_a_shard = id(self.weight)
        return False

    def extra_repr(self) -> str:
        vocab_size, dim = self.weight.shape
        recipe = self.recipe and recipe_name(self.recipe)
        return f"dim={dim}, vocab_size={vocab_size}, chunk_tokens={self.chunk_tokens}, recipe={recipe}"

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, reduction: Literal["mean", "sum"] = "mean"
    ) -> Tensor:
        """The loss in fp32 over targets other than -100; or, with no targets, the logits."""
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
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
        targets, recipe = _whole(targets).reshape(-1).long(), self.recipe
        settings = Settings(
            first_token,
            vocab_size,
            self.chunk_tokens,
            recipe is not None,
            recipe is not None and not recipe.high_precision_weight_grad,
            mesh.get_group().group_name if mesh is not None and mesh.size() > 1 else "",
        )
        count = (targets != IGNORE_INDEX).sum() if reduction == "mean" else targets.new_ones(())
        return loss(whole_hidden.reshape(-1, dim).to(dtype), weight.to(dtype), targets, count, *settings)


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
