"""A Llama whose norms and activation write straight into the FP8 layer that follows them."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fp8dist.ops import CrossEntropyHead, RMSNorm, SwiGLU
from fp8dist.ops.rope import RotaryStage
from fp8dist.parallel.fusion import AddAndNorm, fused, is_plain

from ..architecture import Architecture
from ..shards import local_shard
from . import llama_hub
from .documents import Documents, locate
from .family import ActivationCheckpointing, LanguageModel
from .rope import rotation_table

_CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)

# This compiler takes recomputed attention for random, even without dropout, and saves an RNG state for it.
# It puts that behind a DTensor's saved mesh, and then fails on finding the mesh among the saved tensors.
# Seen in 2.13.0, and in neither 2.11 nor 2.14.1.
_MISPLACES_RNG_STATE = torch.__version__ >= "2.12" and torch.__version__ < "2.14.1"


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

    def forward(self, x: Tensor, rotations: Tensor, documents: Documents | None = None) -> Tensor:
        (update,), _ = fused([self.out], *self.mix(x, rotations, documents))
        return update

    def mix(self, x: Tensor, rotations: Tensor, documents: Documents | None) -> tuple[Tensor, Tensor]:
        """The input of `out`, and the residual stream."""
        projections, residual = fused(
            [AddAndNorm(self.norm), self.qkv, RotaryStage(rotations, self.group)], x
        )
        q, k, v = (heads.unflatten(-1, (-1, self.head_dim)) for heads in projections)
        if documents is not None:
            return documents.attend(q, k, v).flatten(2), residual
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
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

    def forward(self, x: Tensor, rotations: Tensor, documents: Documents | None = None) -> Tensor:
        if self.activation_checkpointing == "full":
            return _recomputed(self._residuals, x, rotations, documents)
        return self._residuals(x, rotations, documents)

    def _residuals(self, x: Tensor, rotations: Tensor, documents: Documents | None) -> Tensor:
        attention, feed_forward = self.attention, self.feed_forward
        is_recomputed = self.activation_checkpointing == "feed_forward"
        if is_recomputed or not (is_plain(attention, Attention) and is_plain(feed_forward, FeedForward)):
            x = x + attention(x, rotations, documents)
            return x + (_recomputed(feed_forward, x) if is_recomputed else feed_forward(x))
        # The same, with both of the stream's gradients and its first addition inside the norms' kernels.
        (update,), x = fused(
            [attention.out, *feed_forward.in_turn()], *attention.mix(x, rotations, documents)
        )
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


class Llama(LanguageModel):
    model_types = ("llama", "qwen2")
    import_config = staticmethod(llama_hub.import_config)
    export_config = staticmethod(llama_hub.export_config)
    source_rows = staticmethod(llama_hub.source_rows)

    embedding: Embedding
    head: CrossEntropyHead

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
        if self.shape.tie_embeddings:
            self.head.weight = cast(nn.Parameter, self.embedding.weight)

    def use_fastest_attention(self, device: torch.device) -> None:
        """From Hopper on, tries cuDNN's attention before PyTorch's own kernels."""
        hopper_or_later = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
        for module in self.modules():
            if isinstance(module, Attention):
                module.prefer_cudnn = hopper_or_later

    def residual_writers(self) -> list[nn.Module]:
        return [layer for block in self._blocks() for layer in (block.attention.out, block.feed_forward.down)]

    def compile_blocks(self, is_tensor_parallel: bool) -> None:
        for block in self._blocks():
            if is_tensor_parallel and block.activation_checkpointing == "full" and _MISPLACES_RNG_STATE:
                # With the checkpoint around the graph, the compiler sees no recomputation.
                block.activation_checkpointing = "none"
                block.forward = partial(_recomputed, torch.compile(block.forward, fullgraph=True))  # type: ignore[method-assign]
            else:
                block.compile(fullgraph=True)

    def plan_tensor_parallel(self, stream: Placement) -> dict[nn.Module, Placement]:
        """The blocks gather and sum by themselves, in the layout that the embedding gives the stream."""
        self.embedding.output_layout = stream
        plan: dict[nn.Module, Placement] = {
            self.embedding: Shard(0),
            self.norm: Replicate(),
            self.head: Shard(0),
        }
        for block in self._blocks():
            attention, feed_forward = block.attention, block.feed_forward
            plan |= dict.fromkeys((attention.norm, feed_forward.norm), Replicate())
            plan |= dict.fromkeys((attention.qkv, feed_forward.gate_up), Shard(0))
            plan |= dict.fromkeys((attention.out, feed_forward.down), Shard(1))
        return plan

    @staticmethod
    def split_sizes(shape: Architecture) -> dict[str, int]:
        return {"model.n_kv_heads": shape.n_kv_heads, "model.ffn_dim": shape.ffn_dim}

    def _blocks(self) -> Iterable[Block]:
        return cast(Iterable[Block], self.blocks)

    def forward(self, tokens: Tensor, targets: Tensor | None = None, bounds: Tensor | None = None) -> Tensor:
        x = self.embedding(tokens)
        rotations = rotation_table(self.shape, tokens.shape[1], tokens.device).to(x.dtype)
        documents = None
        if bounds is not None:
            positions, documents = locate(bounds, tokens, self.shape.head_dim, x.dtype)
            rotations = rotations.index_select(1, positions.flatten())
        for block in self.blocks:
            x = block(x, rotations, documents)
        hidden = self.norm(x)
        return self.head(hidden) if targets is None else self.head(hidden, targets)
