"""Attention that keeps the documents of a packed batch apart."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from fp8dist.cast.hardware import why_emulated

from ..torch_private import mark_dynamic

_CAUSAL: dict[str, Any] = {"window_size": (-1, 0)}
# torch 2.11 has no such argument, and hands fewer key heads to the kernel unasked.
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _CAUSAL["enable_gqa"] = True


class Documents(NamedTuple):
    """What every block needs of a batch's documents: their bounds, or else a mask to add to the scores."""

    bounds: Tensor | None = None
    mask: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [sequences, seq_len, heads, head_dim], and so is the result."""
        if self.bounds is None:
            q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
            return F.scaled_dot_product_attention(q, k, v, self.mask, enable_gqa=True).transpose(1, 2)
        # The kernel needs only a limit on the lengths. The longest itself would be a new constant to compile.
        limit = q.shape[1]
        flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        mixed = varlen_attn(*flat, self.bounds, self.bounds, limit, limit, **_CAUSAL)
        assert isinstance(mixed, Tensor)
        return mixed.view_as(q)


def locate(bounds: Tensor, tokens: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Documents]:
    """Each token's position in its document, in the shape of `tokens`; and the documents, for attention."""
    index = torch.arange(tokens.numel(), dtype=bounds.dtype, device=bounds.device)
    starts = bounds[torch.searchsorted(bounds, index, right=True) - 1]
    positions = (index - starts).view(tokens.shape)
    if _has_flash_kernel(tokens.device, head_dim, dtype):
        # Bounds padded to one size would do too, but backward reserves 128 rows of fp32 for each document.
        mark_dynamic(bounds, 0)
        return positions, Documents(bounds=bounds)
    places = index[: tokens.shape[1]]
    distance = places[:, None] - places
    is_hidden = (distance < 0) | (distance > positions[:, None, :, None])
    return positions, Documents(
        mask=torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
    )


def _has_flash_kernel(device: torch.device, head_dim: int, dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16) or head_dim % 8 or head_dim > 256:
        return False
    # The first covers the dry runs and rehearsals in which a CPU stands for an H100.
    return why_emulated(device) is None or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    )
