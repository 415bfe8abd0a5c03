"""The definition of one AdamW update with stochastic rounding, in plain PyTorch. The kernel must match it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.internals import has_no_data


def as_int32(number: int) -> int:
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


# The multipliers of Chris Wellons's public-domain "lowbias32" hash.
HASH_MULTIPLIERS = (0x7FEB352D, as_int32(0x846CA68B))
QUIET_NAN_BITS = 0x7FC00000

# Temporaries stay within a CPU's cache, and small beside a GPU's memory.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 24


class Update(NamedTuple):
    """What one parameter's update needs beside its four tensors. The host never reads the tensors here."""

    # fp32: the gradient's factor (NaN skips the update), the weight's decay factor, the bias-corrected
    # learning rate, and the bias correction of the second moment's root.
    factors: Tensor
    # Element i is rounded with the bits of scramble(i + step_key + shard_key).
    step_key: Tensor
    shard_key: int
    beta1: float
    beta2: float
    eps: float


def scramble(counters: Tensor) -> Tensor:
    """Hashes int32 counters in place. The masks turn arithmetic shifts into logical ones."""
    counters ^= (counters >> 16).bitwise_and_(0xFFFF)
    counters *= HASH_MULTIPLIERS[0]
    counters ^= (counters >> 15).bitwise_and_(0x1FFFF)
    counters *= HASH_MULTIPLIERS[1]
    counters ^= (counters >> 16).bitwise_and_(0xFFFF)
    return counters


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds fp32 `values` in place to a bf16 neighbour, without bias if `noise` is uniform in 16 bits."""
    # Without the clamp, the carry would turn CUDA's all-ones NaN into a zero.
    values.view(torch.int32).clamp_max_(QUIET_NAN_BITS).add_(noise).bitwise_and_(-0x10000)
    return values


def apply_update(weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, update: Update) -> None:
    """Updates contiguous tensors in place."""
    clip, decay, step_size, correction = update.factors.unbind()
    on_host = weight.is_cpu and not has_no_data(weight)
    skipped = clip.isnan()
    if on_host and skipped:
        return
    weight, grad, exp_avg, exp_avg_sq = (tensor.view(-1) for tensor in (weight, grad, exp_avg, exp_avg_sq))
    chunk = _CPU_CHUNK if on_host else _DEVICE_CHUNK
    for start in range(0, len(weight), chunk):
        part = slice(start, start + chunk)
        clipped = grad[part].float() * clip
        mean = exp_avg[part].float().lerp_(clipped, 1 - update.beta1)
        square = (
            exp_avg_sq[part].float().mul_(update.beta2).addcmul_(clipped, clipped, value=1 - update.beta2)
        )
        change = torch.div(mean, square.sqrt().mul_(correction).add_(update.eps), out=clipped).mul_(step_size)
        moved = (weight[part].float() * decay).sub_(change)

        counters = torch.arange(len(moved), dtype=torch.int32, device=weight.device)
        noise = scramble(counters.add_(update.step_key + as_int32(update.shard_key + start)))
        high, low = (noise >> 16).bitwise_and_(0xFFFF), noise.bitwise_and_(0xFFFF)
        if weight.dtype == torch.bfloat16:
            round_stochastically(moved, high)
        round_stochastically(square, low)
        round_stochastically(mean, low.bitwise_xor_(high))
        for old, new in ((weight[part], moved), (exp_avg[part], mean), (exp_avg_sq[part], square)):
            old.copy_(new if on_host else torch.where(skipped, old, new))
