"""Private operators, and the private state of autograd and of the compiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

__all__ = ["tree_leaves", "tree_map_only"]

scaled_mm = torch._scaled_mm
# Fails without making the host wait for the device.
assert_on_device = torch._assert_async
copy_each, zero_each = torch._foreach_copy_, torch._foreach_zero_
outside_fake_mode = unset_fake_temporarily
no_torch_function: Any = torch._C._disabled_torch_function_impl
backward_pass_id = torch._C._current_graph_task_id
UNSAFE_VIEW, TO_COPY = torch.ops.aten._unsafe_view.default, torch.ops.aten._to_copy.default
PIN_MEMORY = torch.ops.aten._pin_memory.default

_SELECTIVE_CHECKPOINTING = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def is_being_traced(tensor: Tensor) -> bool:
    """True under Dynamo, and under AOTAutograd, where `is_compiling` is false in torch 2.11."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return False
    return isinstance(tensor, FunctionalTensor) or TracingContext.try_get() is not None


@torch.compiler.assume_constant_result
def is_inside_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def has_unknown_size(tensor: Tensor) -> bool:
    """True if a size depends on data, so that a compiler cannot even tell whether it is 0 or 1."""
    return type(tensor) is not Tensor and has_free_unbacked_symbols(tensor.shape)


def has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor))


def wrapper_of(cls: type[Tensor], inner: Tensor, dtype: torch.dtype) -> Any:
    """A tensor of `cls` with no memory of its own, laid out as `inner` is."""
    # A view must be an inference tensor exactly if its base is one.
    is_inference = inner.is_inference()
    differs = torch.is_inference_mode_enabled() != is_inference
    with torch.inference_mode(is_inference) if differs else nullcontext():
        return Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=dtype, device=inner.device
        )


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that an operator changes in place."""
    if func.namespace == "c10d" and "send" not in func.name():  # Their schemas do not say so.
        return tree_leaves(args[0])
    if not func._schema.is_mutable:
        return []
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tree_leaves([given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write])


def plain_tangent(tensor: Tensor) -> Tensor:
    """AOTAutograd asks a subclass's stand-in gradient for its inner tensors, even if that one is plain."""
    tensor.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
    return tensor


def version_of(tensor: Tensor) -> int:
    """Counts in-place writes, except those of fused optimizers and through `.data`."""
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor has no counter.
        return 0


def in_backward() -> bool:
    return backward_pass_id() != -1


def backward_reaches_weights() -> bool:
    """False where `autograd.grad` or `backward(inputs=...)` wants no parameter just behind this node."""
    if torch.autograd._is_checkpoint_valid():
        return True
    nodes: Any = [torch._C._current_autograd_node()]
    # Far enough to pass a hook's cast and the steps out of a DTensor.
    for _ in range(4):
        nodes = {following for node in nodes if node for following, _ in node.next_functions}
        try:
            leaves = (node for node in nodes if isinstance(getattr(node, "variable", None), nn.Parameter))
            if any(torch._C._will_engine_execute_node(leaf) for leaf in leaves):
                return True
        except RuntimeError:  # Raised for a leaf whose gradient `autograd.grad` is to return.
            return True
    return False


def backward_ends_pass() -> bool:
    """False for the first half of a backward pass that is split, as by a zero-bubble schedule."""
    return backward_reaches_weights() or not torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_autograd_function() -> bool:
    """True in the first run of a reentrant checkpoint, and false under `no_grad` alone."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def compiled_backward_creates_graph() -> bool:
    """With `create_graph`, AOTAutograd may run its backward graph as an autograd function's forward."""
    is_wrapped = in_autograd_function() and torch._C._autograd._get_current_graph_task_keep_graph()
    return in_backward() and (torch.is_grad_enabled() or is_wrapped)


def bookkeeping(like: Tensor) -> Any:
    """For state that outlives a forward pass: no inference tensors, and unseen by selective checkpointing."""
    is_plain = not (
        torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch._C._len_torch_dispatch_stack()
    )
    return nullcontext() if is_plain else _outside_modes(like)


@contextmanager
def _outside_modes(like: Tensor) -> Iterator[None]:
    modes = _get_current_dispatch_mode_stack()
    hides = any(isinstance(mode, _SELECTIVE_CHECKPOINTING) for mode in modes) and not has_no_data(like)
    with torch.inference_mode(False), torch.no_grad(), _disable_current_modes() if hides else nullcontext():
        yield


def with_shape(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a fresh result as `matmul` does: an autograd function's view could not be changed in place."""
    return result if result.dim() == len(shape) == 2 else UNSAFE_VIEW(result, shape)


def norm_each(tensors: list[Tensor]) -> list[Tensor]:
    """The L2 norms in fp32; on CUDA, in one pass and with no fp32 copy."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def add_to_each(tensors: list[Tensor], amount: Tensor) -> None:
    torch._foreach_add_(tensors, [amount] * len(tensors))


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those for every module."""
    return any(
        getattr(module, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS
    )


def children_of(module: nn.Module) -> list[nn.Module | None]:
    """Unlike `children`, with repeats."""
    return list(module._modules.values())
