"""A Llama whose norms and activation write straight into the FP8 layer that follows them."""

from contextlib import nullcontext
from functools import partial
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fp8dist.ops import CrossEntropyHead, RMSNorm, SwiGLU
from fp8dist.ops.fusion import AddAndNorm, fused, is_plain
from fp8dist.ops.rope import RotaryStage

from ..architecture import Architecture
from ..shards import local_shard
from .rope import rotation_table

ActivationCheckpointing = Literal["none", "feed_forward", "full"]

_CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Attention(nn.Module):
    """The rows of `qkv` are grouped by kv head (its queries, its key, its value).

    Any tensor-parallel degree that divides the kv heads therefore gets whole groups from an even split.
    """

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.group, self.head_dim = shape.queries_per_kv_head, shape.head_dim
        self.prefer_cudnn = False
        self.norm = RMSNorm(shape.dim, shape.norm_eps)
        self.qkv = nn.Linear(shape.dim, shape.qkv_dim, bias=shape.qkv_bias)
        self.out = nn.Linear(shape.n_heads * shape.head_dim, shape.dim, bias=False)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        (update,), _ = fused([self.out], *self.mix(x, rotations))
        return update

    def mix(self, x: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
        """The input of `out`, and the residual stream."""
        projections, residual = fused(
            [AddAndNorm(self.norm), self.qkv, RotaryStage(rotations, self.group)], x
        )
        q, k, v = (heads.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for heads in projections)
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True) if self.prefer_cudnn else nullcontext():
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2), residual


class FeedForward(nn.Module):
    """The rows of `gate_up` alternate: gate 0, up 0, gate 1, up 1, and so on."""

    def __init__(self, shape: Architecture, save_fp8: bool) -> None:
        super().__init__()
        self.norm = RMSNorm(shape.dim, shape.norm_eps)
        self.gate_up = nn.Linear(shape.dim, 2 * shape.ffn_dim, bias=False)
        self.swiglu = SwiGLU(save_fp8=save_fp8)
        self.down = nn.Linear(shape.ffn_dim, shape.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        (update,), _ = fused(self.in_turn(), x)
        return update

    def in_turn(self) -> list[nn.Module | AddAndNorm]:
        return [AddAndNorm(self.norm), self.gate_up, self.swiglu, self.down]


class Block(nn.Module):
    def __init__(
        self,
        shape: Architecture,
        activation_checkpointing: ActivationCheckpointing = "none",
        save_swiglu_in_fp8: bool = False,
    ) -> None:
        super().__init__()
        self.activation_checkpointing = activation_checkpointing
        self.attention = Attention(shape)
        self.feed_forward = FeedForward(shape, save_swiglu_in_fp8)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        if self.activation_checkpointing == "full":
            return _recomputed(self._residuals, x, rotations)
        return self._residuals(x, rotations)

    def _residuals(self, x: Tensor, rotations: Tensor) -> Tensor:
        attention, feed_forward = self.attention, self.feed_forward
        is_recomputed = self.activation_checkpointing == "feed_forward"
        if is_recomputed or not (is_plain(attention, Attention) and is_plain(feed_forward, FeedForward)):
            x = x + attention(x, rotations)
            return x + (_recomputed(feed_forward, x) if is_recomputed else feed_forward(x))
        # The same, with both of the stream's gradients and its first addition inside the norms' kernels.
        (update,), x = fused([attention.out, *feed_forward.in_turn()], *attention.mix(x, rotations))
        return x + update


class Embedding(nn.Embedding):
    """Vocabulary-parallel once its weight is a DTensor. No rank ever holds a whole gradient."""

    output_layout: Placement = Replicate()

    def forward(self, tokens: Tensor) -> Tensor:
        if not isinstance(self.weight, DTensor):
            return super().forward(tokens)
        rows = self.weight.to_local()
        index = tokens - local_shard(self.weight).offsets[0]
        nearest = index.clamp(0, len(rows) - 1)
        found = F.embedding(nearest, rows).masked_fill((nearest != index).unsqueeze(-1), 0)
        partial_sum = DTensor.from_local(found, self.weight.device_mesh, [Partial()])
        return partial_sum.redistribute(placements=[self.output_layout])


class Llama(nn.Module):
    def __init__(
        self,
        shape: Architecture,
        *,
        activation_checkpointing: ActivationCheckpointing = "none",
        save_swiglu_in_fp8: bool = False,
        head_recipe: str | None = None,
        loss_chunk_tokens: int = 4096,
    ) -> None:
        super().__init__()
        if not shape.vocab_size:
            raise ValueError("A Llama needs its vocab_size")
        self.shape = shape
        self.embedding = Embedding(shape.vocab_size, shape.dim)
        self.blocks = nn.ModuleList(
            Block(shape, activation_checkpointing, save_swiglu_in_fp8) for _ in range(shape.n_layers)
        )
        self.norm = RMSNorm(shape.dim, shape.norm_eps)
        self.head = CrossEntropyHead(
            shape.dim, shape.vocab_size, chunk_tokens=loss_chunk_tokens, recipe=head_recipe
        )
        self.tie_embeddings()

    def tie_embeddings(self) -> None:
        """To be called again after anything that replaces parameters one module at a time."""
        if self.shape.tie_embeddings:
            self.head.weight = cast(nn.Parameter, self.embedding.weight)

    def use_fastest_attention(self, device: torch.device) -> None:
        """From Hopper on, tries cuDNN's attention before PyTorch's own kernels."""
        hopper_or_later = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
        for module in self.modules():
            if isinstance(module, Attention):
                module.prefer_cudnn = hopper_or_later

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The mean loss in fp32, or the logits if there are no targets."""
        x = self.embedding(tokens)
        rotations = rotation_table(self.shape, tokens.shape[1], tokens.device).to(x.dtype)
        for block in self.blocks:
            x = block(x, rotations)
        hidden = self.norm(x)
        return self.head(hidden) if targets is None else self.head(hidden, targets)
