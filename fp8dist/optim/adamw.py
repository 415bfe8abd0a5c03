"""AdamW with bf16 moments and stochastic rounding: 8 bytes a parameter with bf16 weights and gradients."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT, StateDict

from .._torch.dtensors import placed, waited
from .._torch.internals import add_to_each
from ..cast.hardware import uses_kernels
from ..weights.shard import local_shard
from . import update
from .clipping import sharded_mesh_dims, total_norm
from .update import Update, as_int32, scramble

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Shard(NamedTuple):
    parameter: Tensor
    weight: Tensor
    grad: Tensor
    key: int


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` for bf16 or fp32 weights, with clipping by the global norm built in.

    Rounding to bf16 is stochastic, so changes far below one bf16 step still add up. The random bits are a
    hash of the step, the parameter's position, the shard and the element: there is no generator to save.

    After `step`, `grad_norm` holds the norm before clipping, on the device. If it is not finite, nothing
    has changed. Gradients are left as they were.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping; got {max_grad_norm}")
        self.max_grad_norm = max_grad_norm
        self.grad_norm = torch.zeros(())
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_settings({**self.defaults, **param_group})
        super().add_param_group(param_group)
        # Given no state, PyTorch's checkpoint helpers would take a step to make some, and shift the count.
        for parameter in self.param_groups[-1]["params"]:
            if parameter.requires_grad:
                self._state_of(parameter)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        members = [
            (parameter, i) for i, group in enumerate(self.param_groups) for parameter in group["params"]
        ]
        parameters = [parameter for parameter, _ in members]
        if not parameters:
            return loss
        grads = [_local_grad(parameter) for parameter in parameters]
        # Under CPU offload, a DTensor's device is not the one that its collectives need.
        mesh = next((p.device_mesh for p in parameters if isinstance(p, DTensor)), None)
        device = parameters[0].device
        if mesh is not None and device.type == "cpu":
            device = torch.device(mesh.device_type)
        self.grad_norm = norm = total_norm(parameters, grads, device)
        limit = math.inf if self.max_grad_norm is None else self.max_grad_norm
        clip = torch.where(norm.isfinite(), (limit / (norm + 1e-6)).clamp(max=1), math.nan)

        batches: dict[tuple[int, torch.device], list[_Shard]] = defaultdict(list)
        for position, ((parameter, group_index), grad) in enumerate(zip(members, grads, strict=True)):
            if grad is not None:
                self._state_of(parameter)
                shard = _Shard(parameter, local_shard(parameter), grad, _shard_key(parameter, position))
                batches[group_index, shard.weight.device].append(shard)
        for (group_index, device), shards in batches.items():
            self._update(shards, self.param_groups[group_index], clip.to(device))
        return loss

    def _update(self, shards: list[_Shard], group: dict[str, Any], clip: Tensor) -> None:
        counters = [self.state[shard.parameter]["step"] for shard in shards]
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
            moments = [local_shard(self.state[shard.parameter][name]) for name in _MOMENTS]
            settings = Update(factors, step_key, shard.key, beta1, beta2, float(group["eps"]))
            weight = shard.weight.contiguous()
            apply_update(weight, shard.grad.contiguous(), moments[0], moments[1], settings)
            if not shard.weight.is_contiguous():
                shard.weight.copy_(weight)
        # Autograd does not see a kernel's writes, and must refuse a graph that saved the old weights.
        torch.autograd.graph.increment_version([shard.parameter for shard in shards])

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """Creates the state, or moves it after its parameter."""
        if parameter.dtype not in (torch.bfloat16, torch.float32):
            raise TypeError(f"fp8dist.AdamW updates bfloat16 and float32 parameters, got {parameter.dtype}")
        if isinstance(parameter, DTensor) and parameter.device_mesh.get_coordinate() is None:
            raise ValueError("give fp8dist.AdamW only parameters whose mesh includes this rank")
        state = self.state[parameter]
        if state and state["exp_avg"].shape != parameter.shape:
            raise RuntimeError(
                f"a parameter changed shape from {tuple(state['exp_avg'].shape)} "
                f"to {tuple(parameter.shape)}: build a new optimizer"
            )
        if not state or state["step"].device != parameter.device:
            old = {} if not state or state["step"].is_meta else dict(state)
            state["step"] = torch.zeros((), dtype=torch.int64, device=parameter.device)
            for name in _MOMENTS:
                state[name] = torch.zeros_like(
                    parameter, dtype=torch.bfloat16, memory_format=torch.contiguous_format
                )
            for name, value in old.items():
                state[name].copy_(value)
        return state

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Copies into the existing state. The base class would cast the moments to the parameters' dtype."""
        state, loaded = self.state, {}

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
            self.state = state
            for parameter in state.keys() | loaded.keys():
                for name, tensor in self._state_of(parameter).items():
                    if parameter in loaded:
                        tensor.copy_(loaded[parameter][name])
                    else:
                        tensor.zero_()

        # Innermost, so that the user's own hooks see what they would with any optimizer.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(restore_state, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _local_grad(parameter: Tensor) -> Tensor | None:
    grad = parameter.grad
    if grad is None:
        return None
    if grad.is_sparse:
        raise TypeError("fp8dist.AdamW does not take sparse gradients")
    if isinstance(parameter, DTensor):
        assert isinstance(grad, DTensor)
        # A norm under SequenceParallel leaves a sum pending.
        grad = placed(grad, parameter.placements)
    return waited(local_shard(grad))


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
    for option in ("amsgrad", "maximize", "max_grad_norm"):
        if group.get(option):
            raise ValueError(f"a parameter group of fp8dist.AdamW cannot set {option}")


def _check_saved_state(saved_id: object, entry: dict[str, Any], parameter: Tensor) -> None:
    if missing := {"step", *_MOMENTS} - entry.keys():
        raise ValueError(f"the saved state of parameter {saved_id} is not AdamW's: no {sorted(missing)}")
    expected = _layout(parameter)
    for name in _MOMENTS:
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
