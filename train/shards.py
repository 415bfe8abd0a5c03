"""Which part of a tensor this rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


class LocalShard(NamedTuple):
    values: Tensor
    offsets: tuple[int, ...]
    full_shape: torch.Size
    first_replica: bool
    """True on exactly one of the ranks of the mesh that hold these values."""

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))


def local_values(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def local_shard(tensor: Tensor) -> LocalShard:
    """Follows the order in which the splits were made: tensor parallel first, then FSDP within each part.

    DTensor's own account of two splits of one dimension holds only where both are even, and a
    vocabulary often is not.
    """
    offsets, sizes, first_replica = [0] * tensor.ndim, list(tensor.shape), True
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            position = mesh.get_local_rank(axis)
            dim = getattr(placement, "dim", None)
            if dim is None:
                first_replica &= position == 0
                continue
            chunk = -(-sizes[dim] // mesh.size(axis))
            start = min(position * chunk, sizes[dim])
            offsets[dim] += start
            sizes[dim] = min(chunk, sizes[dim] - start)
    values = local_values(tensor).detach()
    if values.numel() and list(values.shape) != sizes:
        raise RuntimeError(f"Expected a shard of shape {sizes}, and found {list(values.shape)}")
    return LocalShard(values, tuple(offsets), tensor.shape, first_replica)
