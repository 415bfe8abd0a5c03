"""What an AdamW does around its update: the global norm, clipping, skipping, and making the moments."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from .._torch.dtensors import local_shard, placed, waited
from .._torch.internals import norm_each
from ..scaling.amax import stack_from_ranks

MOMENTS = ("exp_avg", "exp_avg_sq")


class Shard(NamedTuple):
    """This rank's part of a parameter that has a gradient."""

    parameter: Tensor
    position: int
    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


class ClippingOptimizer(torch.optim.Optimizer):
    """After `step`, `grad_norm` is the norm before clipping. If it is not finite, nothing has changed."""

    step_dtype = torch.float32
    moment_dtype: torch.dtype | None = None

    def __init__(
        self,
        params: ParamsT,
        max_grad_norm: float | None,
        pipeline_group: dist.ProcessGroup | DeviceMesh | None = None,
        **defaults: Any,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping; got {max_grad_norm}")
        self.max_grad_norm, self.grad_norm = max_grad_norm, torch.zeros(())
        self.pipeline_group = (
            pipeline_group.get_group() if isinstance(pipeline_group, DeviceMesh) else pipeline_group
        )
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            k: vars(self)[k] for k in ("max_grad_norm", "grad_norm", "pipeline_group")
        }

    def update(self, shards: list[Shard], group: dict[str, Any], clip: Tensor) -> None:
        """Multiplies the gradients by `clip`, or changes nothing if that is NaN. The host must not wait."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        members = [
            (parameter, i) for i, group in enumerate(self.param_groups) for parameter in group["params"]
        ]
        grads = [_local_grad(parameter) for parameter, _ in members]
        self.grad_norm = norm = total_norm(
            [parameter for parameter, _ in members], grads, self.pipeline_group
        )
        is_taken = norm.isfinite()
        if not self.state and all(
            not isinstance(g["lr"], Tensor) and g["lr"] == 0 for g in self.param_groups
        ):
            # PyTorch's checkpoint helpers take such a step with zero gradients, only to have the state made.
            is_taken &= norm > 0
        clip = torch.where(
            is_taken, ((self.max_grad_norm or math.inf) / (norm + 1e-6)).clamp(max=1), math.nan
        )

        batches: dict[tuple[int, torch.device], list[Shard]] = defaultdict(list)
        for position, ((parameter, index), grad) in enumerate(zip(members, grads, strict=True)):
            if grad is not None:
                weight, state = local_shard(parameter), self.state_of(parameter)
                tensors = (local_shard(state[name]) for name in (*MOMENTS, "step"))
                batches[index, weight.device].append(Shard(parameter, position, weight, grad, *tensors))
        for (index, device), shards in batches.items():
            self.update(shards, self.param_groups[index], clip.to(device))
            # Autograd does not see a kernel's writes, and must refuse a graph that saved the old weights.
            torch.autograd.graph.increment_version([shard.parameter for shard in shards])
        return loss

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """Makes the state, or moves it after its parameter."""
        state = self.state[parameter]
        if state and state["exp_avg"].shape != parameter.shape:
            raise RuntimeError(
                f"a parameter changed shape from {tuple(state['exp_avg'].shape)} "
                f"to {tuple(parameter.shape)}: build a new optimizer"
            )
        if not state or state["step"].device != parameter.device:
            old = {} if not state or state["step"].is_meta else dict(state)
            state |= self.new_state(parameter)
            for name, value in old.items():
                state[name].copy_(value)
        return state

    def new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        like: Any = {"dtype": self.moment_dtype, "memory_format": torch.contiguous_format}
        step = torch.zeros((), dtype=self.step_dtype, device=parameter.device)
        return {"step": step} | {name: torch.zeros_like(parameter, **like) for name in MOMENTS}


def _local_grad(parameter: Tensor) -> Tensor | None:
    if (grad := parameter.grad) is None:
        return None
    if grad.is_sparse:
        raise TypeError("fp8dist.AdamW does not take sparse gradients")
    # A norm under SequenceParallel leaves a sum pending.
    return waited(local_shard(placed(grad, parameter.placements) if isinstance(parameter, DTensor) else grad))  # type: ignore[arg-type]


def sharded_mesh_dims(tensor: Tensor) -> list[int]:
    """The mesh dimensions along which ranks hold different elements."""
    if not isinstance(tensor, DTensor):
        return []
    return [
        dim
        for dim, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and tensor.device_mesh.size(dim) > 1
    ]


def total_norm(
    parameters: Sequence[Tensor], local_grads: Sequence[Tensor | None], stages: dist.ProcessGroup | None
) -> Tensor:
    """An fp32 scalar with the same bits on every rank, so that clipping cannot part replicas.

    There is one collective for each group that shards a parameter, whichever gradients are missing.
    """
    # Under CPU offload, a DTensor's device is not the one that its collectives need.
    device = parameters[0].device if parameters else torch.device("cpu")
    if device.type == "cpu":
        device = torch.device(
            next((p.device_mesh.device_type for p in parameters if isinstance(p, DTensor)), "cpu")
        )
    layouts: dict[tuple[dist.ProcessGroup, ...], dict[object, list[Tensor]]] = {}
    for parameter, grad in zip(parameters, local_grads, strict=True):
        mesh = getattr(parameter, "device_mesh", None)
        groups = tuple(mesh.get_group(dim) for dim in sharded_mesh_dims(parameter)) if mesh else ()
        alike = layouts.setdefault(groups, defaultdict(list))
        if grad is not None and grad.numel():
            alike[grad.device, grad.dtype].append(grad)

    squares = list(torch.zeros(len(layouts), dtype=torch.float32, device=device))
    for square, alike in zip(squares, layouts.values(), strict=True):
        for grads in alike.values():
            square += torch.stack(norm_each(grads)).square().sum().to(device)
    for group in dict.fromkeys(group for groups in layouts for group in groups):
        summed = stack_from_ranks(torch.stack(squares), group).sum(0)
        squares = [summed[i] if group in groups else squares[i] for i, groups in enumerate(layouts)]
    total = sum(squares, torch.zeros((), device=device))
    return (total if stages is None else stack_from_ranks(total, stages).sum()).sqrt()
