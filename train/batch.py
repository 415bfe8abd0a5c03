"""What the data gives to a step. It imports with torch alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    """Each tensor is int64, of shape [sequences, seq_len]."""

    tokens: Tensor
    labels: Tensor
    """The token that follows each of `tokens`."""
    positions: Tensor | None = None
    """The documents' bounds: each token's place in its own document. None makes each sequence one whole."""

    @classmethod
    def from_rows(cls, rows: Tensor) -> "Batch":
        """`rows` is [sequences, seq_len + 1]."""
        return cls(rows[:, :-1], rows[:, 1:])

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, sequences: slice) -> "Batch":
        return self._map(lambda values: values[sequences])

    def split(self, sequences: int) -> list["Batch"]:
        return [self[start : start + sequences] for start in range(0, len(self), sequences)]

    def to(self, device: torch.device) -> "Batch":
        """From the host, without waiting for the device."""
        if device.type == "cpu":
            return self
        return self._map(lambda values: values.contiguous().pin_memory().to(device, non_blocking=True))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        positions = None if self.positions is None else change(self.positions)
        return Batch(change(self.tokens), change(self.labels), positions)
