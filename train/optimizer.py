"""The two optimizers behind one interface, and the learning-rate schedule."""

import math
from collections import defaultdict
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

import fp8dist
from fp8dist.optim.clipping import total_norm

from .shards import local_values

OptimizerName = Literal["adamw", "adamw_bf16"]
Decay = Literal["cosine", "linear", "constant"]

WEIGHT_DTYPES: dict[OptimizerName, torch.dtype] = {"adamw": torch.float32, "adamw_bf16": torch.bfloat16}


class ClippedAdamW(torch.optim.Optimizer):
    """PyTorch's fused AdamW kernel with the contract of `fp8dist.AdamW`.

    The kernel's inputs for loss scaling do the clipping, and skip a non-finite step on the device.
    """

    grad_norm: Tensor

    def __init__(self, params: Any, max_grad_norm: float | None = None, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self.max_grad_norm = max_grad_norm

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        parameters = _parameters(self)
        grads = [None if parameter.grad is None else local_values(parameter.grad) for parameter in parameters]
        self.grad_norm = total_norm(parameters, grads, parameters[0].device)
        excess = (self.grad_norm / self.max_grad_norm).clamp(min=1) if self.max_grad_norm else None
        skip = (~self.grad_norm.isfinite()).float()
        for group in self.param_groups:
            lists = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not (state := self.state[parameter]):  # It was frozen when the optimizer was built.
                    state |= _zero_state(parameter, parameter.dtype)
                for key, tensor in {"param": parameter, "grad": parameter.grad, **state}.items():
                    lists[key].append(local_values(tensor))
            adamw(
                lists["param"],
                lists["grad"],
                lists["exp_avg"],
                lists["exp_avg_sq"],
                [],
                lists["step"],
                fused=True,
                grad_scale=excess,
                found_inf=skip,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
            )


Optimizer: TypeAlias = "ClippedAdamW | fp8dist.AdamW"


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
    state = {
        index: _zero_state(parameter, WEIGHT_DTYPES[name])
        for index, parameter in enumerate(_parameters(optimizer))
        if parameter.requires_grad
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return optimizer


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _zero_state(parameter: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
        "exp_avg": torch.zeros_like(parameter, dtype=dtype),
        "exp_avg_sq": torch.zeros_like(parameter, dtype=dtype),
    }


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
