"""The marker by which FSDP2 finds the FP8 all-gather. Weights that are not sharded stay plain tensors."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.dtensors import local_shard, local_tensor, set_local_tensor
from .._torch.internals import (
    PIN_MEMORY,
    TO_COPY,
    is_being_traced,
    no_torch_function,
    tree_map_only,
    version_of,
    wrapper_of,
    written_by,
)

# Given the module and its shard: what to gather, and what makes the weight of the gathered buffer.
Send = Callable[[nn.Module, Tensor], tuple[Tensor, Any]]

# What FSDP, `to_empty` and `Module.to` do to a shard before they put it back. Optimizer state stays plain.
_MARKED_COPIES = {torch.ops.aten.empty_like.default, torch.ops.aten.new_zeros.default, PIN_MEMORY, TO_COPY}
_clock = itertools.count()


class WeightShard(Tensor):
    """One rank's part of a high-precision weight. It sees every operation on itself and on its views."""

    values_: Tensor
    send: Send | None
    # When the memory was made or last written. Views share the list.
    written: list[int]

    def __new__(
        cls, values: Tensor, send: Send | None = None, written: list[int] | None = None
    ) -> "WeightShard":
        self = wrapper_of(cls, values, values.dtype)
        self.values_, self.send, self.written = values, send, written or [next(_clock)]
        return self

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for tensor in written_by(func, args, kwargs or {}):
            if isinstance(tensor, cls):
                tensor.written[0] = next(_clock)
        plain_args, plain_kwargs = tree_map_only(cls, lambda shard: shard.values_, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if (func.is_view or func in _MARKED_COPIES) and isinstance(shard := args[0], cls):
            return tree_map_only(
                Tensor, lambda t: cls(t, shard.send, shard.written if func.is_view else None), result
            )
        return args[0] if args and result is plain_args[0] else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "WeightShard":
        return WeightShard(inner["values_"])

    def untyped_storage(self) -> torch.UntypedStorage:
        # FSDP compares addresses, while a compiler must not find the wrapper and its values on one storage.
        return super().untyped_storage() if is_being_traced(self) else self.values_.untyped_storage()

    def _memory(self) -> Tensor:
        """For code that goes round PyTorch's operators, and may write."""
        self.written[0] = next(_clock)
        return self.values_

    def data_ptr(self) -> int:
        return self._memory().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self._memory().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        return self._memory().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "WeightShard":
        return WeightShard(self.values_.clone(), self.send)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightShard({self.values_!r})"

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: nn.Module, policy: Any) -> Any:
        assert self.send is not None
        message, receive = self.send(module, self.values_)
        return (message,), receive

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], receive: Any, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> Any:
        weight = receive(outputs[0], dtype, out)
        # FSDP frees and restores the gathered bytes itself, and there is nothing else to free.
        return (weight, ()) if out is None else None


def marker_of(weight: Tensor) -> WeightShard | None:
    return local if isinstance(local := local_tensor(weight), WeightShard) else None


def set_marker(weight: DTensor, send: Send | None) -> None:
    """With no `send`, takes the marker off."""
    values = local_shard(weight)
    set_local_tensor(weight, values if send is None else WeightShard(values.detach(), send))


def last_write(weight: Tensor) -> tuple[Any, ...]:
    """Changes with any write. The counters see what the marker cannot: compiled code, and a state dict."""
    if (marker := marker_of(weight)) is None:
        return ()
    return marker.written[0], version_of(weight), version_of(marker.values_)
