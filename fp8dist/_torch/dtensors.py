"""Steps into and out of a DTensor, which is always the outermost subclass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate


def to_local(tensor: DTensor, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    local = waited(tensor.to_local(grad_placements=grad_placements))
    if not torch.compiler.is_compiling() and local is not tensor._local_tensor:
        # Autograd counts a write to a DTensor on the DTensor alone, so whoever saves this must save that.
        local.dtensor = tensor  # type: ignore[attr-defined]
    return local


def local_tensor(tensor: Tensor) -> Tensor:
    """The very tensor inside a DTensor, where `to_local` gives a view."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_local_tensor(tensor: DTensor, local: Tensor) -> None:
    tensor._local_tensor = local


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a parameter or gradient, on the same memory and without a weight's marker."""
    return getattr(local := local_tensor(tensor), "values_", local)


def waited(tensor: Tensor) -> Tensor:
    """A plain tensor in place of the result of a collective that may still be in flight."""
    if isinstance(tensor, AsyncCollectiveTensor):
        return _Wait.apply(tensor)
    return tensor


def from_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """Wraps a contiguous shard. The explicit shape keeps uneven shards right."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def placed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    return tensor if tensor.placements == tuple(placements) else tensor.redistribute(placements=placements)


def summed(tensor: DTensor, whole_rows: bool = False) -> DTensor:
    """`tensor` with no pending sum and, if asked, with its last dimension unsharded."""
    last = tensor.dim() - 1
    return placed(
        tensor,
        [
            Replicate() if p.is_partial() or (whole_rows and p.is_shard(last)) else p
            for p in tensor.placements
        ],
    )


def map_local(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a function that keeps shapes to a tensor, or to each shard of a DTensor."""
    if not isinstance(tensor, DTensor):
        return function(waited(tensor))
    tensor = summed(tensor)
    return from_local(function(to_local(tensor)), tensor.device_mesh, tensor.placements, tensor.shape)


def partial_where_sharded(placements: Sequence[Placement]) -> list[Placement]:
    """The placements of a replicated parameter's gradient, after each rank has seen its own rows."""
    return [Partial() if placement.is_shard() else Replicate() for placement in placements]


def local_parameter(parameter: Tensor, grad_placements: Sequence[Placement]) -> Tensor:
    """A parameter's shard. Backward sums partial gradients, so `.grad` is placed like the parameter."""
    if not isinstance(parameter, DTensor):
        return parameter
    if not any(placement.is_partial() for placement in grad_placements):
        return to_local(parameter, grad_placements)
    local = to_local(parameter.redistribute(placements=parameter.placements), grad_placements)
    if hasattr(local, "dtensor"):
        local.dtensor = parameter
    return local


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad
