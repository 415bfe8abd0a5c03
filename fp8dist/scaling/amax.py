"""Agrees on many amaxes across ranks, with one all-reduce for each process group."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..cast.tiles import EXPONENT_BITS

# Flat fp32 amaxes, and the groups over which to take their maximum.
Part = tuple[Tensor, Sequence[dist.ProcessGroup]]


def mesh_groups(mesh: DeviceMesh | None) -> list[dist.ProcessGroup]:
    return [] if mesh is None else mesh.get_all_groups()


def max_across_ranks(parts: Sequence[Part]) -> list[Tensor]:
    """Each part's maximum, rounded up to bf16.

    Rounding halves the bytes and changes no scale, as the amaxes at which a scale changes are bf16 values.
    """
    sizes = [part.numel() for part, _ in parts]
    everything = _round_up_to_bf16(torch.cat([part for part, _ in parts]))
    members: dict[dist.ProcessGroup, list[Tensor]] = {}
    for piece, (_, groups) in zip(everything.split(sizes), parts, strict=True):
        for group in groups:
            if group.size() > 1:
                members.setdefault(group, []).append(piece)
    for group, pieces in members.items():
        message = everything if len(pieces) == len(parts) else torch.cat(pieces)
        dist.all_reduce(message, dist.ReduceOp.MAX, group)
        if message is not everything:
            for piece, reduced in zip(pieces, message.split([p.numel() for p in pieces]), strict=True):
                piece.copy_(reduced)
    return list(everything.float().split(sizes))


def stack_from_ranks(local: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's tensor along a new first axis. Adding zeros is exact, in any order of reduction."""
    stacked = local.new_zeros(group.size(), *local.shape)
    stacked[group.rank()] = local
    dist.all_reduce(stacked, group=group)
    return stacked


def _round_up_to_bf16(amax: Tensor) -> Tensor:
    bits = amax.view(torch.int32)
    rounded = (bits + 0xFFFF) >> 16
    # A finite amax must stay finite.
    rounded = torch.where(bits < EXPONENT_BITS, rounded.clamp_max((EXPONENT_BITS >> 16) - 1), rounded)
    return rounded.to(torch.int16).view(torch.bfloat16)
