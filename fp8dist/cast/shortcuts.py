"""Quicker ways to the definition's bits, for eager mode on a CPU."""

from typing import Any

import torch
from torch import Tensor

from ..recipe import E4M3, E5M2

E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(E4M3).float()
# Up to this many elements a table is quickest, as it takes the fewest calls.
_MOST_FOR_A_TABLE = 1 << 16


class Constants:
    """On small tensors, turning Python numbers into tensors would take longer than the arithmetic."""

    def __init__(self, *numbers: float) -> None:
        self.numbers = numbers
        self.tensors = [
            torch.tensor(n, dtype=torch.int32 if type(n) is int else torch.float32, device="cpu")
            for n in numbers
        ]

    def beside(self, tensor: Tensor) -> Any:
        return self.tensors if type(tensor) is Tensor and tensor.is_cpu else self.numbers


def suits_a_table(data: Tensor) -> bool:
    return type(data) is Tensor and data.is_cpu and data.dtype == E4M3 and data.numel() <= _MOST_FOR_A_TABLE


def look_up(table: Tensor, data: Tensor) -> Tensor:
    # Dense, in the order that the bytes have in memory.
    codes = data.view(torch.uint8).int()
    return table.index_select(0, codes.as_strided((codes.numel(),), (1,))).as_strided(
        codes.shape, codes.stride()
    )


def decode(data: Tensor) -> Tensor:
    """`data.float()`, which on a CPU is five to ten times slower than a table or than moving bits."""
    if suits_a_table(data):
        return look_up(E4M3_VALUES, data)
    if type(data) is not Tensor or not data.is_cpu or data.numel() == 0:
        return data.float()
    bits = data.view(torch.int8).to(torch.int16)
    if data.dtype == E5M2:
        return bits.mul_(256).view(torch.float16).float()
    # Only NaN has all seven low bits set, and fp16 would read it as a number.
    if (data.view(torch.uint8) & 0x7F).amax() == 0x7F:
        return data.float()
    # Widening copied the sign into the fifth exponent bit; the exponent's bias differs by 8.
    return bits.mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
