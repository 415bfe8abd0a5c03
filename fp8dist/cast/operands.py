"""What a cast reads and what it writes. Everything here is a matrix."""

import math
from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor

from ..recipe import Tile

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


class Flattened(NamedTuple):
    """`as_matrix(data)`, so that a compiled graph saves its input itself, and not a view of it."""

    data: Tensor

    def values(self) -> Tensor:
        return as_matrix(self.data).float()


class Unscaled(NamedTuple):
    """A product whose power-of-two scales its reader applies: a column of them, and perhaps a row."""

    data: Tensor
    row_scale: Tensor
    column_scale: Tensor | None

    def values(self) -> Tensor:
        scale = self.row_scale if self.column_scale is None else self.row_scale * self.column_scale
        return self.data.float() * scale


class Measured(NamedTuple):
    """`data`, with the amaxes that its two casts need, as the bits of fp32 values."""

    data: Tensor | Quantized
    amax: Tensor | None
    flipped_amax: Tensor | None

    def values(self) -> Tensor:
        raise TypeError("only the kernels make and read a measured matrix")


class Producer(Protocol):
    """A matrix that a cast computes as it reads, and that is never written to memory.

    It is a named tuple that begins with a matrix. Its cast also writes its by-products.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    def values(self) -> Tensor:
        """The definition, in fp32."""

    def byproducts(self) -> tuple[Any, ...]:
        """Their definition."""

    def again(self, byproducts: tuple[Any, ...]) -> "Producer":
        """The same matrix with no by-products, as far as those given, if any, allow."""

    def loader(self) -> Any:
        """The kernels' `Loader` for it."""


Matrix = Tensor | Quantized | Rounded | Flattened | Unscaled | Measured
Source = Matrix | Producer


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
    # For a transposed output: it is cast from the untransposed output's bytes.
    from_straight: bool = False


class Casts(NamedTuple):
    straight: Quantized | None
    flipped: Quantized | None
    byproducts: tuple[Any, ...] = ()


def rounded(matrix: Tensor, dtype: torch.dtype) -> Source:
    """Rounding to the compute dtype first makes autocast, FSDP's mixed precision and a bf16 model agree."""
    return matrix if matrix.dtype == dtype else Rounded(matrix, dtype)


def stored(source: Any) -> Tensor:
    """The first tensor that a cast of `source` reads."""
    while isinstance(source, tuple):
        source = source[0]
    return source


def is_producer(source: Source) -> TypeGuard[Producer]:
    return hasattr(source, "byproducts")


def shape_of(source: Source) -> tuple[int, int]:
    if is_producer(source):
        return source.shape
    *leading, columns = stored(source).shape
    return math.prod(leading), columns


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
