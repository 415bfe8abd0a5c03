"""What FSDP2 knows of its parameters and its passes."""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor


class ShardedParameter(NamedTuple):
    """One parameter under `fully_shard`."""

    fsdp_param: Any
    fsdp_group: Any = None

    @property
    def parameter(self) -> DTensor:
        return self.fsdp_param.sharded_param

    @property
    def owners(self) -> list[tuple[nn.Module, str]]:
        """The modules that hold it, with its name in each. FSDP gathers it for the first."""
        info = self.fsdp_param._module_info
        return [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names, strict=True),
        ]

    @property
    def gathered_shape(self) -> torch.Size:
        return self.fsdp_param._orig_size

    @property
    def padded_shard_shape(self) -> torch.Size:
        return self.fsdp_param.padded_sharded_param_size

    @property
    def shard_dim(self) -> int:
        return self.fsdp_param.fsdp_placement.dim

    @property
    def shard_group(self) -> ProcessGroup | None:
        return getattr(self.fsdp_param.mesh_info, "shard_process_group", None)

    @property
    def replica_group(self) -> ProcessGroup | None:
        return getattr(self.fsdp_param.mesh_info, "replicate_process_group", None)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.fsdp_param.mp_policy.param_dtype or self.parameter.dtype

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return self.fsdp_param.post_forward_mesh_info not in (None, self.fsdp_param.mesh_info)

    @property
    def sums_replicas(self) -> bool:
        """Whether a backward pass now ends with the gradients summed over all ranks."""
        return self.fsdp_group.reduce_grads and self.fsdp_group.all_reduce_grads

    def pending_gradients(self) -> Iterator[tuple[Any, str]]:
        """Where FSDP sums gradients that it is not to send yet. This stream first waits for those it sent."""
        self.fsdp_group._wait_for_post_backward()
        yield self.fsdp_group, "_partial_reduce_output"
        if hasattr(self.fsdp_param, "_unsharded_param"):
            yield self.fsdp_param._unsharded_param, "grad"

    @property
    def has_gather_buffers(self) -> bool:
        return bool(self.fsdp_param.all_gather_outputs)

    def forget_gather_buffers(self) -> None:
        """The next gather makes new ones, as the first did."""
        self.fsdp_param.all_gather_outputs = []
        vars(self.fsdp_param).pop("_unsharded_param", None)


def being_sharded() -> ShardedParameter | None:
    """The parameter that `fully_shard` is installing further up the stack. Nothing else shows it so early."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not FSDPParam.__init__.__code__:
        frame = frame.f_back
    return None if frame is None else ShardedParameter(frame.f_locals["self"])


def _state(unit: nn.Module) -> Any:
    return unit._get_fsdp_state()  # type: ignore[operator]


def sharded_parameters(unit: nn.Module) -> list[ShardedParameter]:
    """The parameters that one `fully_shard` call took, in the order of its collectives' buffers."""
    groups = getattr(_state(unit), "_fsdp_param_groups", None) or [_state(unit)._fsdp_param_group]
    return [ShardedParameter(param, group) for group in groups if group for param in group.fsdp_params]


_unit_of: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()
_indexed: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def unit_of(module: nn.Module) -> nn.Module | None:
    """The module whose `fully_shard` call took the parameters of `module`."""
    for unit in () if module in _unit_of else list(_module_state_mapping):
        if unit not in _indexed and isinstance(unit, FSDPModule):
            _indexed.add(unit)
            _unit_of.update(
                {owner: weakref.ref(unit) for p in sharded_parameters(unit) for owner, _ in p.owners}
            )
    return _unit_of[module]() if module in _unit_of else None


def units_under_same_root(unit: nn.Module) -> list[nn.Module]:
    """The root first, and alike on each rank. Until the root has run, FSDP knows of no other units."""
    return [
        member for each in _state(unit)._state_ctx.all_states or [_state(unit)] for member in each._modules
    ]


def device_of(unit: nn.Module) -> torch.device:
    return _state(unit)._device


def has_run(unit: nn.Module) -> bool:
    return bool(_state(unit)._state_ctx.all_states)


def is_in_forward(unit: nn.Module) -> bool:
    return _state(unit)._training_state.name == "FORWARD"


def forward_is_running(unit: nn.Module) -> bool:
    """Whether any unit under the same root is inside its forward pass."""
    return _state(unit)._state_ctx.iter_forward_root is not None
