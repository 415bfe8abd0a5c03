"""The norm of a model's gradients, whatever mixture of meshes they are sharded over."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._torch.internals import norm_each
from ..scaling.amax import stack_from_ranks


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
    parameters: Sequence[Tensor], local_grads: Sequence[Tensor | None], device: torch.device
) -> Tensor:
    """An fp32 scalar with the same bits on every rank, so that clipping cannot part replicas.

    There is one collective for each group that shards a parameter, whichever gradients are missing.
    """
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
    return torch.stack(squares).sum().sqrt()
