"""The baselines' model: a Llama as it is usually written, from PyTorch's own layers."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8dist_train.architecture import Architecture
from fp8dist_train.model.rope import rotation_table

_CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # With fp32 weights under autocast, this keeps the fused kernel and a bf16 result.
        with torch.autocast("cuda", enabled=False):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class PlainBlock(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        dim, self.head_dim = shape.dim, shape.head_dim
        self.prefer_cudnn = False
        self.attention_norm, self.feed_forward_norm = Norm(dim, shape.norm_eps), Norm(dim, shape.norm_eps)
        self.q = nn.Linear(dim, shape.n_heads * shape.head_dim, bias=shape.qkv_bias)
        self.k = nn.Linear(dim, shape.n_kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.v = nn.Linear(dim, shape.n_kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.out = nn.Linear(shape.n_heads * shape.head_dim, dim, bias=False)
        self.gate = nn.Linear(dim, shape.ffn_dim, bias=False)
        self.up = nn.Linear(dim, shape.ffn_dim, bias=False)
        self.down = nn.Linear(shape.ffn_dim, dim, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, self.head_dim)) for layer in (self.q, self.k, self.v))
        q, k, v = (heads.transpose(1, 2) for heads in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True) if self.prefer_cudnn else nullcontext():
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class PlainLlama(nn.Module):
    def __init__(self, shape: Architecture, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.compute_dtype = shape, compute_dtype
        self.embedding = nn.Embedding(shape.vocab_size, shape.dim)
        self.blocks = nn.ModuleList(PlainBlock(shape) for _ in range(shape.n_layers))
        self.norm = Norm(shape.dim, shape.norm_eps)
        self.head = nn.Linear(shape.dim, shape.vocab_size, bias=False)
        if shape.tie_embeddings:
            self.head.weight = self.embedding.weight

    def use_fastest_attention(self, device: torch.device) -> None:
        """The same kernel as the trainer's Llama."""
        for block in self.blocks:
            block.prefer_cudnn = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """All that follows the blocks, so that it can be compiled as one."""
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets.flatten())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(tokens).to(self.compute_dtype)
        table = rotation_table(self.shape, tokens.shape[1], tokens.device).to(x.dtype)
        cos, sin = table.unsqueeze(2).repeat(1, 1, 1, 2)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.loss(x, targets)
