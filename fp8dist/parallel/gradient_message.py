"""One hop of the FP8 gradient reduction, and the bytes that it sends."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..cast import definition
from ..cast.hardware import uses_kernels
from ..cast.operands import Quantized, Target
from ..cast.quantize import quantize
from ..recipe import BLOCK, E4M3, ROW_BLOCK

# No fold or re-tiling follows, so a scale can put each block's largest value exactly on an FP8 number.
_TARGET = Target(E4M3, ROW_BLOCK, power_of_two=False)


class _Piece(NamedTuple):
    """Part of one parameter's shard: its columns among the gradients, and its bytes in the message."""

    columns: slice
    data: slice
    # None for a piece that travels in fp32.
    scales: slice | None


class GradientMessage:
    """A row of bytes for each destination. Blocks start afresh with each parameter."""

    def __init__(self, shards: list[tuple[int, bool]], like: Tensor) -> None:
        """`shards` has each parameter's number of elements for one rank, and whether they travel in FP8."""
        total = sum(size for size, _ in shards)
        # The reference cast makes several fp32 copies, so it takes a sixteenth at a time.
        longest = max(total, 1) if uses_kernels(like) else max(total // (16 * BLOCK), 32) * BLOCK
        self.pieces: list[_Piece] = []
        self.width = column = 0
        for size, in_fp8 in shards:
            for start in range(0, size, longest):
                n = min(longest, size - start)
                data = self._reserve(n if in_fp8 else 4 * n)
                scales = self._reserve(4 * -(-n // BLOCK)) if in_fp8 else None
                self.pieces.append(_Piece(slice(column, column + n), data, scales))
                column += n

    def _reserve(self, size: int) -> slice:
        start = self.width
        self.width += -(-size // 16) * 16
        return slice(start, start + size)

    def reduce(
        self,
        gradients: Tensor,
        group: dist.ProcessGroup,
        peers: range,
        factor: float = 1.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """Deals the rows of `gradients` to `peers` in turn, and sums those that this rank is dealt."""
        position, rows_each = peers.index(group.rank()), gradients.shape[0] // len(peers)
        sent = (
            self._encode(gradients).view(rows_each, len(peers), -1).transpose(0, 1).contiguous().flatten(0, 1)
        )
        received = torch.empty_like(sent)
        # Empty splits leave the other ranks out, which spares making a process group for each hop.
        splits = [rows_each if rank in peers else 0 for rank in range(group.size())]
        dist.all_to_all_single(received, sent, splits, splits, group)
        del sent

        if out is None:
            out = gradients.new_empty((rows_each, gradients.shape[1]), dtype=torch.float32)
        own = gradients[position :: len(peers)]
        for columns, data, scales in self.pieces:
            if scales is None:
                exact = received[:, data].view(torch.float32).unflatten(0, (len(peers), rows_each))
                out[:, columns] = exact.sum(0) * factor
            else:
                parts = Quantized(
                    received[:, data].view(E4M3), received[:, scales].view(torch.float32), ROW_BLOCK
                )
                decode_and_sum(parts, own[:, columns], position, factor, out[:, columns])
        return out

    def _encode(self, gradients: Tensor) -> Tensor:
        message = gradients.new_empty((gradients.shape[0], self.width), dtype=torch.uint8)
        for columns, data, scales in self.pieces:
            if scales is None:
                message[:, data].view(torch.float32).copy_(gradients[:, columns])
            else:
                cast = quantize(gradients[:, columns], _TARGET, out=message[:, data].view(E4M3))
                message[:, scales].view(torch.float32).copy_(cast.scale)
        return message


def decode_and_sum(parts: Quantized, own: Tensor, position: int, factor: float, out: Tensor) -> None:
    """Sums the peers' rows of `parts` in fp32, in order. The exact `own` replaces those at `position`."""
    if uses_kernels(own):
        from . import gradient_kernel

        return gradient_kernel.decode_and_sum(parts, own, position, factor, out)
    total = own.to(torch.float32, copy=True)
    for peer, (data, scale) in enumerate(
        zip(parts.data.split(len(own)), parts.scale.split(len(own)), strict=True)
    ):
        if peer != position:
            total += definition.values(Quantized(data, scale, ROW_BLOCK))
    out.copy_(total.mul_(factor))
