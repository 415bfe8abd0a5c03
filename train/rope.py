"""Rotary position embeddings, applied while the fused projection is split into queries, keys and values."""

import math
from typing import Any

import torch
from torch import Tensor

from .architecture import Architecture


def rotation_table(shape: Architecture, seq_len: int, device: torch.device) -> Tensor:
    """Cosines and sines in fp32, as [2, seq_len, 1, 1, head_dim / 2] to broadcast over heads."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device=device) / shape.head_dim
    frequencies = 1 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling.kind == "linear":
        frequencies = frequencies / scaling.factor
    elif scaling.kind == "llama3":
        turns = scaling.original_seq_len * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    positions = torch.arange(seq_len, dtype=torch.float32, device=device)
    angles = positions.view(-1, 1, 1, 1) * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def split_and_rotate(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [batch, seq, kv heads, queries per kv head + 2, head_dim], and rotates queries and keys.

    No result is a view of `qkv`, so attention does not keep that buffer alive until backward.
    """
    if not torch.compiler.is_compiling():
        return _SplitAndRotate.apply(qkv, table)
    q, k, v = _split(qkv)
    return _rotated(q, table), _rotated(k, table), v.contiguous()


def _split(qkv: Tensor) -> list[Tensor]:
    return qkv.split_with_sizes([qkv.shape[-2] - 2, 1, 1], dim=-2)  # type: ignore[return-value]


def _rotated(x: Tensor, table: Tensor) -> Tensor:
    cos, sin = table.unbind()
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def _rotate_into(out: Tensor, x: Tensor, table: Tensor, direction: int) -> Tensor:
    cos, sin = table.unbind()
    first, second = x.chunk(2, dim=-1)
    out_first, out_second = out.chunk(2, dim=-1)
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin, value=direction)
    return out


class _SplitAndRotate(torch.autograd.Function):
    """What the compiler makes of `_rotated`, for eager mode: no temporaries, and one gradient buffer."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(table)
        ctx.shape = qkv.shape
        q, k, v = _split(qkv)
        q, k = (_rotate_into(x.new_empty(x.shape), x, table, 1) for x in (q, k))
        return q, k, v.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (table,) = ctx.saved_tensors
        grad_qkv = grads[0].new_empty(ctx.shape)
        q, k, v = _split(grad_qkv)
        _rotate_into(q, grads[0], table, -1)
        _rotate_into(k, grads[1], table, -1)
        v.copy_(grads[2])
        return grad_qkv, None
