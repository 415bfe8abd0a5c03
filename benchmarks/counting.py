"""Counts the bytes that an eager CUDA step would keep and move, on meta tensors.

Fake CUDA tensors cannot run backward without a driver. Meta tensors can, and take fp8dist's CUDA path.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "_scaled_mm", "_scaled_mm_v2", "blockwise_product"}
_TOUCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_IGNORE_FIRST_ARGUMENT = {
    "copy_",
    "fill_",
    "zero_",
    "new_zeros",
    "new_ones",
    "new_full",
    "zeros_like",
    "ones_like",
}
# These read as much as they write, not their whole first argument.
_LOOK_UPS = {"embedding", "gather", "nll_loss_forward", "nll_loss_backward"}


class AsOnCuda(TorchFunctionMode):
    """Picks the fused operators that CUDA would, where the meta device would decompose them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return aten._scaled_dot_product_flash_attention(*args, is_causal=kwargs["is_causal"])[0]
        if func is F.rms_norm:
            return _fused_rms_norm(*args, **kwargs)
        return func(*args, **kwargs)


def _fused_rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _FusedRMSNorm.apply(x, weight)


class _FusedRMSNorm(torch.autograd.Function):
    """Saves and moves what CUDA's kernels do. Their backward has no meta version."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, _ = ctx.saved_tensors
        return grad * x, torch.empty_like(weight)


def _bytes(tensors: Any) -> int:
    """A broadcast dimension is read once."""
    return sum(
        math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride or not size)
        * t.itemsize
        for t in tree_leaves(tensors)
        if isinstance(t, Tensor)
    )


class Traffic(TorchDispatchMode):
    """Bytes read and written by each operator and kernel, outside matrix products and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(is_traceable_wrapper_subclass(leaf) for leaf in tree_leaves((args, kwargs))):
            return NotImplemented  # the subclass goes first, and its own operators come back here
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if func.is_view or name in _PRODUCTS or name in _TOUCH_NOTHING or "attention" in name:
            return result
        if name == "kernel":  # stands for a Triton launch: its name, what it reads, and what it writes
            self.bytes[args[0]] += _bytes(args[1:])
        elif name == "_fused_adamw_":
            weights, _, means, squares = args[:4]
            self.bytes[name] += _bytes(args[:4]) + _bytes([weights, means, squares])
        else:
            read = [args[1:] if name in _IGNORE_FIRST_ARGUMENT else args, kwargs | {"out": None}]
            if name in _LOOK_UPS:
                read = [] if name.startswith("nll") else [result]
            written = args[0] if result is None and name.startswith("_foreach") else result
            self.bytes[name] += _bytes(read) + _bytes(written)
        return result


def _storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):
            yield from _storages(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        else:
            yield tensor.untyped_storage()


def held_bytes(tensors: Iterable[Tensor], apart_from: Iterable[Tensor] = ()) -> int:
    """The memory that `tensors` keep alive, with shared storage counted once."""
    return sum(storage.nbytes() for storage in set(_storages(tensors)) - set(_storages(apart_from)))


def saved_for_backward(forward: Callable[[], object]) -> list[Tensor]:
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    return saved
