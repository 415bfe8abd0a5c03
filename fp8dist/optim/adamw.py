"""AdamW with bf16 moments and stochastic rounding: 8 bytes a parameter with bf16 weights and gradients."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT, StateDict

from .._torch.internals import add_to_each
from ..cast.hardware import uses_kernels
from . import update
from .clipping import MOMENTS, ClippingOptimizer, Shard, sharded_mesh_dims
from .update import Update, as_int32, scramble


class AdamW(ClippingOptimizer):
    """`torch.optim.AdamW` for bf16 or fp32 weights, with clipping by the global norm built in.

    Rounding to bf16 is stochastic, so changes far below one bf16 step still add up. The random bits are a
    hash of the step, the parameter's position, the shard and the element: there is no generator to save.
    `foreach`, `fused` and `capturable` change nothing, as there is one implementation.
    """

    step_dtype, moment_dtype = torch.int64, torch.bfloat16

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        max_grad_norm: float | None = None,
        *,
        pipeline_group: ProcessGroup | DeviceMesh | None = None,
        amsgrad: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_settings(
            defaults | {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        )
        super().__init__(params, max_grad_norm, pipeline_group, **defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_settings({**self.defaults, **param_group})
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            if parameter.requires_grad:
                _check_parameter(parameter)

    def new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        _check_parameter(parameter)
        return super().new_state(parameter)

    def update(self, shards: list[Shard], group: dict[str, Any], clip: Tensor) -> None:
        counters = [shard.step for shard in shards]
        add_to_each(counters, clip.isfinite().long())
        steps = torch.stack(counters)
        lr, (beta1, beta2) = group["lr"], map(float, group["betas"])
        exact_steps = steps.double()
        ones = torch.ones_like(exact_steps)
        columns = [
            ones * clip,
            ones * (1 - lr * group["weight_decay"]),
            lr / (1 - beta1**exact_steps),
            (1 - beta2**exact_steps).rsqrt(),
        ]
        rows = torch.stack(columns, dim=1).float()
        for shard, factors, step_key in zip(
            shards, rows.unbind(), scramble(steps.int()).unbind(), strict=True
        ):
            if uses_kernels(shard.weight):
                from .update_kernel import apply_update
            else:
                apply_update = update.apply_update
            settings = Update(
                factors,
                step_key,
                _shard_key(shard.parameter, shard.position),
                beta1,
                beta2,
                float(group["eps"]),
            )
            _check_parameter(shard.weight)
            weight = shard.weight.contiguous()
            apply_update(weight, shard.grad.contiguous(), shard.exp_avg, shard.exp_avg_sq, settings)
            if not shard.weight.is_contiguous():
                shard.weight.copy_(weight)

    def state_dict(self) -> StateDict:
        """A parameter that is yet to be updated gets zeros, so that a checkpoint has somewhere to load."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        # One that has left the groups since, as for its shard, takes them along.
        for parameter in self.state.keys() - set(parameters):
            if self.state[parameter]["step"] == 0:
                del self.state[parameter]
        for parameter in parameters:
            if parameter.requires_grad:
                self.state_of(parameter)
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Copies into the existing state. The base class would cast the moments to the parameters' dtype."""
        earlier, loaded = self.state, {}

        def take_state(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            saved_ids = [saved_id for group in saved["param_groups"] for saved_id in group["params"]]
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            if len(saved_ids) == len(parameters):  # else the base class reports it
                for saved_id, parameter in zip(saved_ids, parameters, strict=True):
                    if entry := saved["state"].get(saved_id):
                        _check_saved_state(saved_id, entry, parameter)
                        loaded[parameter] = entry
            for group in saved["param_groups"]:
                _check_settings(group)
            return {**saved, "state": {}}

        @torch.no_grad()
        def restore_state(_: torch.optim.Optimizer) -> None:
            for parameter, entry in loaded.items():
                self.state[parameter] = earlier[parameter]
                for name, tensor in self.state_of(parameter).items():
                    tensor.copy_(entry[name])

        # Innermost, so that the user's own hooks see what they would with any optimizer.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(restore_state, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _check_parameter(parameter: Tensor) -> None:
    if parameter.dtype not in (torch.bfloat16, torch.float32):
        raise TypeError(f"fp8dist.AdamW updates bfloat16 and float32 parameters, got {parameter.dtype}")
    if isinstance(parameter, DTensor) and parameter.device_mesh.get_coordinate() is None:
        raise ValueError("give fp8dist.AdamW only parameters whose mesh includes this rank")


def _shard_key(parameter: Tensor, position: int) -> int:
    """Differs between parameters and between shards, but not between replicas."""
    place = [position]
    if isinstance(parameter, DTensor):
        coordinate = parameter.device_mesh.get_coordinate() or ()
        place += [coordinate[dim] for dim in sharded_mesh_dims(parameter)]
    return as_int32(zlib.crc32(repr(place).encode()))


def _check_settings(group: dict[str, Any]) -> None:
    if not 0 <= group["lr"] < math.inf or not 0 <= group["weight_decay"] < math.inf:
        raise ValueError(
            f"lr and weight_decay must be in [0, inf), got {group['lr']} and {group['weight_decay']}"
        )
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers in [0, 1), got {group['betas']}")
    if not torch.finfo(torch.float32).tiny <= group["eps"] < math.inf:
        raise ValueError(f"eps must be positive in float32, got {group['eps']}")
    for option in ("amsgrad", "maximize", "differentiable", "max_grad_norm"):
        if group.get(option):
            raise ValueError(f"fp8dist.AdamW cannot set {option} for a group of parameters")


def _check_saved_state(saved_id: object, entry: dict[str, Any], parameter: Tensor) -> None:
    if missing := {"step", *MOMENTS} - entry.keys():
        raise ValueError(f"the saved state of parameter {saved_id} is not AdamW's: no {sorted(missing)}")
    expected = _layout(parameter)
    for name in MOMENTS:
        if (actual := _layout(entry[name])) != expected:
            raise ValueError(
                f"the saved {name} of parameter {saved_id} is {actual}, expected {expected}. "
                "To change the layout of ranks, load through torch.distributed.checkpoint."
            )


def _layout(tensor: Tensor) -> str:
    shape = f"of shape {tuple(tensor.shape)}"
    if isinstance(tensor, DTensor):
        return f"{shape}, placed {tensor.placements} on a mesh of {tensor.device_mesh.shape}"
    return shape
