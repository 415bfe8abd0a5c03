"""The private PyTorch APIs that fp8dist relies on, apart from the tensor subclass protocol."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives as functional_collectives
from torch import Tensor, nn
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

__all__ = ["functional_collectives", "tree_leaves", "tree_map_only"]

_SELECTIVE_CHECKPOINTING = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)


def scaled_mm(*args: Any, **kwargs: Any) -> Tensor:
    return torch._scaled_mm(*args, **kwargs)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails without making the host wait for the device."""
    torch._assert_async(condition, message)


def copy_each(destinations: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(destinations, sources)


def is_being_traced(tensor: Tensor) -> bool:
    """True under Dynamo, and under AOTAutograd, where `is_compiling` is false in torch 2.11."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return False
    return isinstance(tensor, FunctionalTensor) or TracingContext.try_get() is not None


def has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor))


def plain_tangent(tensor: Tensor) -> Tensor:
    """AOTAutograd asks a subclass's stand-in gradient for its inner tensors, even if that one is plain."""
    tensor.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
    return tensor


def outside_fake_mode() -> Any:
    return unset_fake_temporarily()


def version_of(tensor: Tensor) -> int:
    """Counts in-place writes, except those of fused optimizers and through `.data`."""
    return tensor._version


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def bookkeeping(like: Tensor) -> Iterator[None]:
    """For state that outlives a forward pass: no inference tensors, and unseen by selective checkpointing."""
    modes = _get_current_dispatch_mode_stack()
    hides = any(isinstance(mode, _SELECTIVE_CHECKPOINTING) for mode in modes) and not has_no_data(like)
    with torch.inference_mode(False), torch.no_grad(), _disable_current_modes() if hides else nullcontext():
        yield


def local_tensor(tensor: DTensor) -> Tensor:
    """The very tensor inside a DTensor, where `to_local` gives a view."""
    return tensor._local_tensor


def set_local_tensor(tensor: DTensor, local: Tensor) -> None:
    tensor._local_tensor = local


class ShardedParameter(NamedTuple):
    """One parameter under `fully_shard`."""

    fsdp_param: Any
    fsdp_group: Any

    @property
    def parameter(self) -> DTensor:
        return self.fsdp_param.sharded_param

    @property
    def owners(self) -> list[nn.Module]:
        """The modules that hold it. FSDP names the first to the all-gather extension."""
        return [self.fsdp_param._module_info.module, *self.fsdp_param._module_info.shared_modules]

    @property
    def names_in_owners(self) -> list[str]:
        return [self.fsdp_param._module_info.param_name, *self.fsdp_param._module_info.shared_param_names]

    @property
    def name(self) -> str:
        return self.fsdp_param._param_fqn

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
    def shard_group(self) -> torch.distributed.ProcessGroup | None:
        return getattr(self.fsdp_param.mesh_info, "shard_process_group", None)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.fsdp_param.mp_policy.param_dtype or self.parameter.dtype

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return self.fsdp_group._use_post_forward_mesh

    def forget_gather_buffers(self) -> None:
        """The next gather makes new ones, as the first did."""
        self.fsdp_param.all_gather_outputs = []
        vars(self.fsdp_param).pop("_unsharded_param", None)


def sharded_parameters(unit: nn.Module) -> list[ShardedParameter]:
    """The parameters that one `fully_shard` call took, in the order of its collectives' buffers."""
    state = unit._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [ShardedParameter(param, group) for group in groups if group for param in group.fsdp_params]


def fsdp_unit_of(module: nn.Module) -> nn.Module | None:
    """The module whose `fully_shard` call took the parameters of `module`."""
    for unit in list(_module_state_mapping):
        if isinstance(unit, FSDPModule) and any(module in p.owners for p in sharded_parameters(unit)):
            return unit
    return None


def fsdp_units_under_same_root(unit: nn.Module) -> list[nn.Module]:
    """The same list on each rank. Until the root's first forward pass, FSDP knows of no other units."""
    state = unit._get_fsdp_state()  # type: ignore[operator]
    return [member for each in state._state_ctx.all_states or [state] for member in each._modules]


def fsdp_has_run(unit: nn.Module) -> bool:
    return bool(unit._get_fsdp_state()._state_ctx.all_states)  # type: ignore[operator]


def fsdp_forward_is_running(unit: nn.Module) -> bool:
    """Whether any unit under the same root is inside its forward pass."""
    return unit._get_fsdp_state()._state_ctx.iter_forward_root is not None  # type: ignore[operator]


def premultiplier(op: Any) -> float:
    """The factor inside a PREMUL_SUM reduce op."""
    return float(op.__getstate__()[1])


def with_shape(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a fresh result as `matmul` does: an autograd function's view could not be changed in place."""
    return result if result.shape == shape else torch.ops.aten._unsafe_view(result, shape)


def norm_each(tensors: list[Tensor]) -> list[Tensor]:
    """The L2 norms in fp32; on CUDA, in one pass and with no fp32 copy."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def add_to_each(tensors: list[Tensor], amount: Tensor) -> None:
    torch._foreach_add_(tensors, [amount] * len(tensors))


def process_group_named(name: str) -> torch.distributed.ProcessGroup:
    """A custom operator can take a group only by its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def all_gather_together(tensors: list[Tensor], group: torch.distributed.ProcessGroup) -> list[Tensor]:
    """One collective that gathers each of `tensors`, of one dtype, along its first dimension."""
    operators = torch.ops._c10d_functional
    results = operators.all_gather_into_tensor_coalesced(tensors, group.size(), group.group_name)
    return [operators.wait_tensor(result) for result in results]


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those for every module."""
    every = nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every._global_forward_pre_hooks
        or every._global_forward_hooks
        or every._global_backward_pre_hooks
        or every._global_backward_hooks
    )
