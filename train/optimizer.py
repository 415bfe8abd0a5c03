"""The two optimizers behind one interface, and the learning-rate schedule."""

import math
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

import fp8dist
from fp8dist.optim.clipping import ClippingOptimizer, Shard

OptimizerName = Literal["adamw", "adamw_bf16"]
Decay = Literal["cosine", "linear", "constant"]

WEIGHT_DTYPES: dict[OptimizerName, torch.dtype] = {"adamw": torch.float32, "adamw_bf16": torch.bfloat16}


class ClippedAdamW(ClippingOptimizer):
    """PyTorch's fused AdamW kernel, whose inputs for loss scaling clip and skip on the device."""

    def update(self, shards: list[Shard], group: dict[str, Any], clip: Tensor) -> None:
        adamw(
            [shard.weight for shard in shards],
            [shard.grad for shard in shards],
            [shard.exp_avg for shard in shards],
            [shard.exp_avg_sq for shard in shards],
            [],
            [shard.step for shard in shards],
            fused=True,
            grad_scale=clip.reciprocal() if self.max_grad_norm else None,
            found_inf=clip.isnan().float(),
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )


Optimizer: TypeAlias = ClippingOptimizer


def build_optimizer(
    model: nn.Module,
    name: OptimizerName,
    *,
    lr: float = 3e-4,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.1,
    max_grad_norm: float | None = 1.0,
) -> Optimizer:
    """Weight decay applies to matrices only, not to norms and biases."""
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in model.parameters() if parameter.ndim > 1]},
        {
            "params": [parameter for parameter in model.parameters() if parameter.ndim == 1],
            "weight_decay": 0.0,
        },
    ]
    kind = ClippedAdamW if name == "adamw" else fp8dist.AdamW
    optimizer = kind(
        groups, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
    )
    # Now, not in the first update: a checkpoint loads into it, and the first step shows whether all fits.
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if parameter.requires_grad:
            optimizer.state_of(parameter)
    return optimizer


def lr_fraction(
    step: int, *, steps: int, warmup_steps: int, decay: Decay, decay_fraction: float, final_fraction: float
) -> float:
    """The share of the peak rate at `step`, counted from 1: warm-up, a plateau, then decay."""
    if step <= warmup_steps:
        return step / warmup_steps
    decay_steps = decay_fraction * (steps - warmup_steps)
    if decay == "constant" or steps - step >= decay_steps:
        return 1.0
    remaining = (steps - step) / decay_steps
    if decay == "cosine":
        remaining = (1 - math.cos(math.pi * remaining)) / 2
    return final_fraction + (1 - final_fraction) * remaining
