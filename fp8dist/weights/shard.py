"""The marker by which FSDP2 finds the FP8 all-gather. Weights that are not sharded stay plain tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.internals import local_tensor, set_local_tensor, tree_map_only

aten = torch.ops.aten

# What FSDP, `to_empty` and `Module.to` do to a shard before they put it back. Optimizer state stays plain.
_KEEPS_MARKER = {
    aten.alias.default,
    aten.as_strided.default,
    aten.detach.default,
    aten.empty_like.default,
    aten.new_zeros.default,
    aten.slice.Tensor,
    aten.view.default,
    aten._pin_memory.default,
    aten._to_copy.default,
}


class WeightShard(Tensor):
    """One rank's part of a high-precision weight. It holds no scale, so none can go stale in it."""

    values_: Tensor

    def __new__(cls, values: Tensor) -> "WeightShard":
        with torch.inference_mode(values.is_inference()):
            self = Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                values.stride(),
                values.storage_offset(),
                dtype=values.dtype,
                device=values.device,
            )
        self.values_ = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(cls, lambda shard: shard.values_, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if func in _KEEPS_MARKER:
            return cls(result)
        return args[0] if args and result is plain_args[0] else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "WeightShard":
        return WeightShard(inner["values_"])

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.values_.untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "WeightShard":
        return WeightShard(self.values_.clone())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightShard({self.values_!r})"

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: nn.Module, mp_policy: Any
    ) -> tuple[tuple[Tensor], Any]:
        # That module needs Float8Linear, which needs this one.
        from .passes import bytes_to_gather

        return bytes_to_gather(module, self.values_)

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], unpack: Any, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        weight = unpack(outputs[0], dtype, out)
        # FSDP frees and restores the gathered bytes itself, and there is nothing else to free.
        return (weight, ()) if out is None else None


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a parameter or gradient, as a plain tensor on the same memory."""
    if isinstance(tensor, DTensor):
        tensor = local_tensor(tensor)
    return tensor.values_ if isinstance(tensor, WeightShard) else tensor


def is_marked(tensor: Tensor | None) -> bool:
    return isinstance(tensor, DTensor) and isinstance(local_tensor(tensor), WeightShard)


def mark(weight: DTensor) -> None:
    if not is_marked(weight):
        set_local_tensor(weight, WeightShard(local_shard(weight).detach()))


def unmark(weight: DTensor) -> None:
    set_local_tensor(weight, local_shard(weight))
