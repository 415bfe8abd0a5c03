"""What a cast reads and what it writes. Everything here is a matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from .recipe import ROW_BLOCK, Tile

# A fold multiplies by a scale times this, which keeps the result near the size of the true products.
FOLD_GAIN = 128.0


class Quantized(NamedTuple):
    """FP8 `data` that stands for `data * scale`, with one fp32 scale for each tile."""

    data: Tensor
    scale: Tensor
    tile: Tile

    def t(self) -> "Quantized":
        return Quantized(self.data.t(), self.scale.t(), (self.tile[1], self.tile[0]))


class Rounded(NamedTuple):
    """`data.to(dtype)`, never written to memory."""

    data: Tensor
    dtype: torch.dtype


class Normalized(NamedTuple):
    """RMSNorm of `data`, never written to memory."""

    data: Tensor
    weight: Tensor | None
    eps: float


class Gated(NamedTuple):
    """SwiGLU of the alternating gate and up columns of `data`, never written to memory."""

    data: Tensor
    # If `data` is FP8, its scales for 1 x 128 tiles.
    scale: Tensor | None = None

    @property
    def pairs(self) -> "Tensor | Quantized":
        return self.data if self.scale is None else Quantized(self.data, self.scale, ROW_BLOCK)


Source = Tensor | Quantized | Rounded | Normalized | Gated


class Target(NamedTuple):
    """One output of a cast. Tile, scale and fold refer to the output, also where that is transposed."""

    dtype: torch.dtype
    tile: Tile
    # Known beforehand; values past its range saturate. Without it the scale follows from the amax.
    scale: Tensor | None = None
    # The other operand's scales, one for each column, multiplied in before the cast.
    fold: Tensor | None = None
    # One fp32 element, raised in place to the source's amax.
    observed: Tensor | None = None
    power_of_two: bool = True
    # False if `scale` came from these very values, which spares the reference three passes.
    may_saturate: bool = True


def rounded(matrix: Tensor, dtype: torch.dtype) -> Source:
    """Rounding to the compute dtype first makes autocast, FSDP's mixed precision and a bf16 model agree."""
    return matrix if matrix.dtype == dtype else Rounded(matrix, dtype)


def stored(source: Source) -> Tensor:
    """The tensor that a cast of `source` reads."""
    return source if isinstance(source, Tensor) else source.data


def shape_of(source: Source) -> tuple[int, int]:
    rows, columns = stored(source).shape
    return (rows, columns // 2) if isinstance(source, Gated) else (rows, columns)


def grid_shape(shape: tuple[int, ...], tile: Tile) -> tuple[int, int]:
    """The shape of the scales of a matrix. The last tile along an axis may be cut short."""
    rows, columns = (
        1 if side is None else (n + side - 1) // side for n, side in zip(shape, tile, strict=True)
    )
    return rows, columns


def as_matrix(tensor: Tensor) -> Tensor:
    """Merges all leading dimensions into the rows."""
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor.reshape(1, tensor.numel())
