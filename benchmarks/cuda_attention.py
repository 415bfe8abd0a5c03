"""A model of PyTorch's CUDA kernels for variable-length attention, which refuses what they refuse."""

import itertools
from typing import Any

import torch
from torch import Tensor


def flash_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bounds: Tensor,
    k_bounds: Tensor,
    longest_q: int,
    longest_k: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`aten::_flash_attention_forward`, of which `varlen_attn` uses the first two results."""
    mixed, log_sums = torch.empty_like(q), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
    for rows in _documents(q, k, v, q_bounds, k_bounds, min(longest_q, longest_k)):
        scores = _scores(q[rows], k[rows], is_causal, options)
        log_sums[:, rows] = scores.logsumexp(-1)
        mixed[rows] = (scores.softmax(-1) @ _for_each_query_head(v[rows], q)).transpose(0, 1)
    return mixed, log_sums, torch.zeros(2, dtype=torch.uint64), torch.empty(()), q.new_empty(0)


def flash_backward(
    of_mixed: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mixed: Tensor,
    log_sums: Tensor,
    q_bounds: Tensor,
    k_bounds: Tensor,
    longest_q: int,
    longest_k: int,
    dropout: float,
    is_causal: bool,
    *random_state: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`aten::_flash_attention_backward`. Like it, this reads the forward pass's results."""
    of_q, of_k, of_v = (torch.empty_like(heads) for heads in (q, k, v))
    for rows in _documents(q, k, v, q_bounds, k_bounds, min(longest_q, longest_k)):
        queries, keys, values, upstream, result = (
            _for_each_query_head(heads[rows], q) for heads in (q, k, v, of_mixed, mixed)
        )
        weights = (_scores(q[rows], k[rows], is_causal, options) - log_sums[:, rows, None]).exp()
        of_scores = weights * (upstream @ values.mT - (upstream * result).sum(-1, keepdim=True))
        of_scores *= _scale(q, options)
        of_q[rows] = (of_scores @ keys).transpose(0, 1)
        for shared, by_query_head in ((of_k, of_scores.mT @ queries), (of_v, weights.mT @ upstream)):
            shared[rows] = by_query_head.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return of_q, of_k, of_v


def _documents(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, k_bounds: Tensor, limit: int) -> list[slice]:
    offsets = bounds.tolist()
    documents = list(itertools.starmap(slice, itertools.pairwise(offsets)))
    needs = {
        "fp16 or bf16": q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16),
        "[tokens, heads, head_dim]": q.ndim == 3 and k.shape == v.shape and q.shape[::2] == k.shape[::2],
        "contiguous heads": q.stride(-1) == k.stride(-1) == v.stride(-1) == 1,
        "a head_dim that is a multiple of 8, up to 256": q.shape[-1] % 8 == 0 and q.shape[-1] <= 256,
        "key heads that divide the query heads": q.shape[1] % k.shape[1] == 0,
        "contiguous int32 bounds": bounds.dtype == torch.int32 and bounds.is_contiguous(),
        # CUDA checks none of these, and would leave rows unwritten.
        "the queries' bounds for the keys": torch.equal(bounds, k_bounds),
        "bounds that cover the tokens": offsets[0] == 0 and offsets[-1] == len(q),
        "no document above the stated length": all(0 <= d.stop - d.start <= limit for d in documents),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise RuntimeError(f"variable-length attention needs {'; '.join(unmet)}")
    return documents


def _for_each_query_head(heads: Tensor, q: Tensor) -> Tensor:
    """In fp32, as [query heads, tokens, head_dim]."""
    return heads.float().repeat_interleave(q.shape[1] // heads.shape[1], 1).transpose(0, 1)


def _scale(q: Tensor, options: dict[str, Any]) -> float:
    return options.get("scale") or q.shape[-1] ** -0.5


def _scores(q: Tensor, k: Tensor, is_causal: bool, options: dict[str, Any]) -> Tensor:
    scores = _for_each_query_head(q, q) @ _for_each_query_head(k, q).mT * _scale(q, options)
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None]
    left, right = options["window_size_left"], 0 if is_causal else options["window_size_right"]
    is_hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    return scores.masked_fill(is_hidden, -torch.inf)


KERNELS = {"_flash_attention_forward": flash_forward, "_flash_attention_backward": flash_backward}
