"""Clipping, both moments, decay, the update and stochastic rounding, in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from ..cast.kernels.launch import blocks, launch
from .update import HASH_MULTIPLIERS, QUIET_NAN_BITS, Update

_BLOCK = 2048
_FIRST_MULTIPLIER = tl.constexpr(HASH_MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(HASH_MULTIPLIERS[1])
_QUIET_NAN_BITS = tl.constexpr(QUIET_NAN_BITS)


@triton.jit
def _scramble(counters):
    counters = (counters ^ ((counters >> 16) & 0xFFFF)) * _FIRST_MULTIPLIER
    counters = (counters ^ ((counters >> 15) & 0x1FFFF)) * _SECOND_MULTIPLIER
    return counters ^ ((counters >> 16) & 0xFFFF)


@triton.jit
def _round_stochastically(values, noise):
    bits = tl.minimum(values.to(tl.int32, bitcast=True), _QUIET_NAN_BITS) + noise
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["shard_key"])
def adamw_kernel(
    weight,
    grad,
    exp_avg,
    exp_avg_sq,
    factors,
    step_key,
    shard_key,
    size,
    one_minus_beta1,
    beta2,
    one_minus_beta2,
    eps,
    BLOCK: tl.constexpr,
):
    clip = tl.load(factors)
    if clip == clip:  # not NaN
        index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = index < size
        clipped = tl.load(grad + index, inside, other=0.0).to(tl.float32) * clip
        mean = tl.load(exp_avg + index, inside, other=0.0).to(tl.float32)
        square = tl.load(exp_avg_sq + index, inside, other=0.0).to(tl.float32)
        moved = tl.load(weight + index, inside, other=0.0).to(tl.float32)

        mean += one_minus_beta1 * (clipped - mean)
        square = square * beta2 + one_minus_beta2 * clipped * clipped
        change = mean / (tl.sqrt(square) * tl.load(factors + 3) + eps) * tl.load(factors + 2)
        moved = moved * tl.load(factors + 1) - change

        noise = _scramble(index.to(tl.int32) + tl.load(step_key) + shard_key)
        high, low = (noise >> 16) & 0xFFFF, noise & 0xFFFF
        if weight.dtype.element_ty == tl.bfloat16:
            tl.store(weight + index, _round_stochastically(moved, high), inside)
        else:
            tl.store(weight + index, moved, inside)
        tl.store(exp_avg_sq + index, _round_stochastically(square, low), inside)
        tl.store(exp_avg + index, _round_stochastically(mean, low ^ high), inside)


def apply_update(weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, update: Update) -> None:
    launch(
        adamw_kernel,
        blocks(weight.numel(), _BLOCK),
        weight,
        grad,
        exp_avg,
        exp_avg_sq,
        update.factors,
        update.step_key,
        update.shard_key,
        weight.numel(),
        1 - update.beta1,
        update.beta2,
        1 - update.beta2,
        update.eps,
        writes=(),
        updates=(weight, exp_avg, exp_avg_sq),
        BLOCK=_BLOCK,
        num_warps=8,
    )
