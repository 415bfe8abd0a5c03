"""The softmax of a chunk of logits and its gradient: by kernels where they run, and defined here.

The target is kept apart from the other columns, so that a confident token's gradient is no difference of
nearly equal numbers, and so that its size is known before it is cast.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ...cast.definition import FP8_MAX
from ...cast.hardware import uses_kernels
from ...recipe import E4M3
from ...scaling.amax import stack_from_ranks

STRAIGHT_GAIN = FP8_MAX[E4M3]
# A finite maximum keeps a row of -inf from giving exp(-inf + inf).
_LOWEST = -3.0e38


class Softmax(NamedTuple):
    """One entry a token. The gradient is `-rest` at the target and `peak * exp(logit - largest)` elsewhere.

    A token that is not counted has zeros.
    """

    # A target outside the columns is another rank's.
    targets: Tensor
    # This rank's largest logit beside the target's, and its probability.
    largest: Tensor
    peak: Tensor
    # One minus the target's probability.
    rest: Tensor


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def losses_and_softmax(
    logits: Tensor, targets: Tensor, counted: Tensor, group: dist.ProcessGroup | None
) -> tuple[Tensor, Softmax]:
    """For contiguous logits, whose other columns are on the other ranks of `group`."""
    statistics = _statistics(logits, targets)
    largest, log_others, at_target = statistics
    if group is not None:
        parts = stack_from_ranks(statistics[1:], group)
        log_others, at_target = parts[:, 0].logsumexp(0), parts[:, 1].sum(0)
    margin = log_others - at_target
    peak = (largest - torch.logaddexp(log_others, at_target)).exp_()
    entries = torch.stack([F.softplus(margin, threshold=40), largest, peak, margin.sigmoid()])
    losses, largest, peak, rest = entries.where(counted, 0)
    return losses, Softmax(targets, largest, peak, rest)


def into_gradient(logits: Tensor, softmax: Softmax) -> Tensor:
    """Overwrites `logits` with softmax minus one-hot."""
    if uses_kernels(logits):
        from . import softmax_kernel

        softmax_kernel.into_gradient(logits, *softmax)
        return logits
    others = _relative(logits, softmax).mul_(softmax.peak[:, None])
    return logits.copy_(_set_targets(others, softmax.targets, -softmax.rest))


def cast_gradient(
    logits: Tensor, softmax: Softmax, straight: Tensor | None, flipped: Tensor | None, gain: Tensor | None
) -> None:
    """Writes the gradient in FP8, twice.

    `straight` gets it without the target, and with each token's peak at `STRAIGHT_GAIN`. `flipped` gets
    its transpose, times each token's `gain`.
    """
    if uses_kernels(logits):
        from . import softmax_kernel

        softmax_kernel.cast_gradient(logits, *softmax, straight, STRAIGHT_GAIN, flipped, gain)
        return
    relative = _set_targets(_relative(logits, softmax), softmax.targets, 0)
    if straight is not None:
        straight.copy_(relative * STRAIGHT_GAIN)
    if flipped is not None and gain is not None:
        others = relative.mul_((softmax.peak * gain)[:, None])
        flipped.copy_(_set_targets(others, softmax.targets, -softmax.rest * gain).to(flipped.dtype).t())


def finish_hidden_gradient(product: Tensor, weight: Tensor, softmax: Softmax, out: Tensor) -> None:
    """Scales the product of the straight gradient by the peaks, and adds the targets' own rows exactly."""
    if uses_kernels(product):
        from . import softmax_kernel

        softmax_kernel.hidden_gradient(product, weight, softmax.targets, softmax.peak, softmax.rest, out)
        return
    row, is_here = _locate(softmax.targets, len(weight))
    own = weight[row[:, 0]].where(is_here, 0)
    out.copy_(product * softmax.peak[:, None] - own * softmax.rest[:, None])


def _statistics(logits: Tensor, targets: Tensor) -> Tensor:
    """Three rows: the maximum and the log-sum-exp without the target, and the target's logit or zero."""
    if uses_kernels(logits):
        from . import softmax_kernel

        return softmax_kernel.statistics(logits, targets, _LOWEST)
    values = logits.to(precise(logits.dtype), copy=True)
    column, is_here = _locate(targets, values.shape[1])
    at_target = values.gather(1, column).where(is_here, 0)[:, 0]
    largest = _set_targets(values, targets, -math.inf).amax(1).clamp_(min=_LOWEST)
    log_others = largest + values.sub_(largest[:, None]).exp_().sum(1).log_()
    # An infinite logit for the target would otherwise pass for a loss of zero.
    return torch.stack([largest, log_others, at_target.where(at_target != math.inf, math.nan)])


def _relative(logits: Tensor, softmax: Softmax) -> Tensor:
    relative = (logits - softmax.largest[:, None]).exp_()
    return relative.masked_fill_(softmax.peak[:, None] == 0, 0)


def _locate(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    nearest = targets.clamp(0, columns - 1)
    return nearest[:, None], (nearest == targets)[:, None]


def _set_targets(matrix: Tensor, targets: Tensor, entries: Tensor | float) -> Tensor:
    column, is_here = _locate(targets, matrix.shape[1])
    kept = matrix.gather(1, column)[:, 0]
    return matrix.scatter_(1, column, torch.where(is_here[:, 0], entries, kept)[:, None])
