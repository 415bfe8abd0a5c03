"""Rotary position embeddings, applied while a fused projection is split into queries, keys and values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cast import definition
from ..cast.hardware import uses_kernels
from ..cast.operands import shape_of, stored
from .chain import Forward, Gradients, Kind


class RotaryStage(NamedTuple):
    """Ends a chain. A row holds, for each kv head, its `group` queries, its key and its value.

    `table` holds cosines and sines as [2, positions, head_dim / 2], and rows run through the positions in
    turn: where positions restart, the table has one for each row. No result is a view of the projection, so
    attention does not keep that alive until backward.
    """

    table: Tensor
    group: int

    @property
    def parameters(self) -> tuple[()]:
        return ()

    @property
    def kind(self) -> Kind:
        return "other"

    def forward(self, flow: Forward) -> "RotaryStage":
        (rows, columns), (_, positions, half) = shape_of(flow.value), self.table.shape
        if (rows and rows % positions) or columns % (2 * half * (self.group + 2)):
            raise RuntimeError(
                f"expected whole sequences of {positions} and whole groups of {self.group + 2} heads of "
                f"{2 * half}, got {rows} rows of {columns}"
            )
        if uses_kernels(stored(flow.value)):
            from . import rope_kernel

            flow.value = rope_kernel.split_and_rotate(flow.value, self.table, self.group)
        else:
            heads = _by_head(definition.values(flow.value), self.table, int(self.group) + 2)
            queries, keys, values = heads.split_with_sizes([self.group, 1, 1], dim=-2)
            parts = _rotated(queries, self.table, 1), _rotated(keys, self.table, 1), values.clone()
            flow.value = tuple(part.to(flow.dtype).flatten(1) for part in parts)
        return self

    def backward(self, gradients: Gradients) -> tuple[()]:
        gradients.value = RotatedGradient(*gradients.value, self.table)  # type: ignore[call-arg]
        return ()


class RotatedGradient(NamedTuple):
    """The projection's gradient, from those of the queries, keys and values."""

    of_queries: Tensor
    of_keys: Tensor
    of_values: Tensor
    table: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.of_keys.shape[0], self.of_queries.shape[1] + 2 * self.of_keys.shape[1]

    def values(self) -> Tensor:
        table, group = self.table, int(self.of_queries.shape[1] // self.of_keys.shape[1])
        parts = [
            _rotated(_by_head(self.of_queries.float(), table, group), table, -1),
            _rotated(_by_head(self.of_keys.float(), table, 1), table, -1),
            _by_head(self.of_values.float(), table, 1),
        ]
        return torch.cat(parts, -2).flatten(1)

    def byproducts(self) -> tuple[()]:
        return ()

    def again(self, byproducts: tuple[Any, ...]) -> "RotatedGradient":
        return self

    def loader(self) -> Any:
        from . import rope_kernel

        return rope_kernel.gradient_loader(self)


def _by_head(matrix: Tensor, table: Tensor, group: int) -> Tensor:
    """As [rows, kv heads, group, head_dim]."""
    head_dim = 2 * int(table.shape[2])
    return matrix.unflatten(1, (int(matrix.shape[1]) // (group * head_dim), group, head_dim))


def _rotated(heads: Tensor, table: Tensor, direction: int) -> Tensor:
    positions = torch.arange(heads.shape[0], device=table.device) % table.shape[1]
    cos, sin = table.float()[:, positions, None, None]
    first, second = heads.chunk(2, dim=-1)
    sin = sin * direction
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
