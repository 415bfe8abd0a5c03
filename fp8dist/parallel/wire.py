"""Gathers of activations and their gradients at one byte an element, on a one-dimensional mesh."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._torch.collectives import all_gather_together
from .._torch.dtensors import from_local, placed, to_local
from .._torch.internals import assert_on_device, is_being_traced
from ..cast.opaque import own_kernels
from ..cast.operands import Target, as_matrix
from ..cast.quantize import quantize
from ..recipe import Tile
from ..tensor import Float8Tensor, Guard, plain

_ROUNDED = Guard(
    "this input was gathered in FP8 for the linear layers that read it, and something else reads it too. "
    "Give its module PyTorch's own plan, which gathers the exact values, or use the input outside the module."
)


def can_gather(tile: Tile, tensor: DTensor) -> bool:
    """False where a rank's columns may end inside a tile that does not span them all."""
    is_sharded_by_columns = tensor.placements[0].is_shard(tensor.dim() - 1)
    return tile[1] is None if is_sharded_by_columns else tile[0] in (1, None)


@torch.compiler.allow_in_graph
def gather(tensor: DTensor) -> DTensor:
    """Shard to Replicate, in FP8 if the shards are. The gradient returns in high precision."""
    return _Gather.apply(tensor)


@torch.compiler.allow_in_graph
def scatter(tensor: DTensor, dim: int) -> DTensor:
    """Partial or Replicate to Shard. A gradient that returns in FP8 is gathered in FP8."""
    return _Scatter.apply(tensor, dim)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> DTensor:
        ctx.placements = tensor.placements
        return _gathered(tensor, is_input=True)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> DTensor:  # type: ignore[override]
        return placed(grad, ctx.placements)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, dim: int) -> DTensor:
        return tensor.redistribute(placements=[Shard(dim)])

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:  # type: ignore[override]
        return _gathered(grad, is_input=False), None


def _gathered(tensor: DTensor, is_input: bool) -> DTensor:
    mesh, (placement,), local = tensor.device_mesh, tensor.placements, to_local(tensor)
    if not isinstance(placement, Shard):
        return placed(tensor, [Replicate()])
    size = tensor.shape[placement.dim] if is_input else None
    if not isinstance(local, Float8Tensor) or not can_gather(local.scale_tile, tensor):
        _agree(local.new_empty(0, dtype=torch.float32), size, mesh)
        return placed(from_local(plain(local).contiguous(), mesh, [placement], tensor.shape), [Replicate()])

    matrix = local.matrix()
    if matrix.tile[0] is None or placement.is_shard(tensor.dim() - 1):
        # The tile spans ranks. Moving to the largest of their scales only shifts exponents.
        scale = _agree(matrix.scale.flatten(), size, mesh).view(matrix.scale.shape)
        with own_kernels():
            shifted = quantize(matrix, Target(matrix.data.dtype, matrix.tile, scale))
        (data,) = _gather_bytes([shifted.data.reshape(local.shape)], tensor)
    else:
        # The scales cannot travel with this check: their number is the very thing that it doubts.
        _agree(matrix.scale.new_empty(0), size, mesh)
        exponents = (matrix.scale.view(torch.int32) >> 23).to(torch.uint8)
        exponents = exponents.reshape(*local.shape[:-1], exponents.shape[1])
        data, exponents = _gather_bytes([local.fp8, exponents], tensor)
        scale = (as_matrix(exponents).to(torch.int32) << 23).view(torch.float32)
    result = Float8Tensor(data, scale, matrix.tile, local.dtype, _ROUNDED if is_input else None)
    return from_local(result, mesh, [Replicate()], tensor.shape)


def _gather_bytes(shards: list[Tensor], like: DTensor) -> list[Tensor]:
    """The whole of each of the one-byte `shards`, which are split as `like` is, through one collective."""
    dim, ranks = cast(Shard, like.placements[0]).dim, like.device_mesh.size()
    length = like.shape[dim]
    longest = (length + ranks - 1) // ranks
    messages = [_padded(shard.view(torch.uint8), dim, longest).contiguous() for shard in shards]
    received = all_gather_together(messages, like.device_mesh.get_group())
    # Before joining: a change of dtype after it would make Inductor copy twice.
    received = [each.view(shard.dtype) for each, shard in zip(received, shards, strict=True)]
    return [_joined(each, dim, ranks).narrow(dim, 0, length).contiguous() for each in received]


def _padded(shard: Tensor, dim: int, length: int) -> Tensor:
    if shard.shape[dim] == length:
        return shard
    return F.pad(shard, (0, 0) * (shard.dim() - 1 - dim) + (0, length - shard.shape[dim]))


def _joined(received: Tensor, dim: int, ranks: int) -> Tensor:
    """The ranks' bytes arrive end to end. Joining them along `dim` is a view if nothing lies before it."""
    shape = [received.shape[0] // ranks, *received.shape[1:]]
    runs, run_bytes = math.prod(shape[:dim]), math.prod(shape[dim:])
    shape[dim] *= ranks
    if runs == 1 or received.numel() == 0:
        return received.view(shape)
    parts = received.view(ranks, runs, run_bytes)
    if is_being_traced(parts) or run_bytes % 8:
        return parts.transpose(0, 1).contiguous().view(shape)
    # Uncompiled, a strided copy moves one element at a time, so the elements had better be wide.
    return parts.view(torch.int64).transpose(0, 1).contiguous().view(received.dtype).view(shape)


def _agree(scales: Tensor, size: int | None, mesh: DeviceMesh) -> Tensor:
    """The largest of each scale over the ranks, after checking that they all expect the same `size`.

    A plain local tensor is taken for an even shard. If it is not, the ranks would start gathers of
    different sizes, and hang or read garbage.
    """
    message = scales
    if size is not None:
        # fp32 holds integers exactly up to here.
        expected = scales.new_full((1,), size % 2**24)
        message = torch.cat([scales, expected, -expected])
    if math.prod(message.shape) == 0:
        return scales
    message = to_local(placed(from_local(message, mesh, [Partial("max")], message.shape), [Replicate()]))
    if size is not None:
        assert_on_device(
            message[-2] == -message[-1],
            "the ranks' shards of this input differ in length. Make the sequence length a multiple of the "
            "tensor-parallel size, or pass a DTensor (use_local_output=False), which knows its full shape.",
        )
    return message[: scales.shape[0]]
