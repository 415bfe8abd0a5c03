"""What the data gives to a step. It imports with torch alone."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

NOT_COUNTED = -100
"""The label of a token whose successor does not count in the loss."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Each tensor is int64, of shape [sequences, seq_len]."""

    tokens: Tensor
    labels: Tensor
    """The token that follows each of `tokens`, or NOT_COUNTED."""
    documents: list[list[int]] | None = None
    """For each sequence, the lengths of the documents that fill it. None makes each sequence one whole.

    They stay on the host, so that a batch is split with no wait for the device.
    """

    def __post_init__(self) -> None:
        sequences, seq_len = self.tokens.shape
        if self.documents is not None and (
            len(self.documents) != sequences
            or any(sum(lengths) != seq_len or min(lengths) < 1 for lengths in self.documents)
        ):
            raise ValueError(f"The documents must fill each of {sequences} sequences of {seq_len} tokens")

    @classmethod
    def from_rows(cls, rows: Tensor) -> "Batch":
        """`rows` is [sequences, seq_len + 1]."""
        return cls(rows[:, :-1], rows[:, 1:])

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, sequences: slice) -> "Batch":
        documents = self.documents and self.documents[sequences]
        return Batch(self.tokens[sequences], self.labels[sequences], documents)

    def split(self, sequences: int) -> list["Batch"]:
        return [self[start : start + sequences] for start in range(0, len(self), sequences)]

    def to(self, device: torch.device) -> "Batch":
        """From the host, without waiting for the device."""
        return Batch(_sent(self.tokens, device), _sent(self.labels, device), self.documents)

    def counted(self) -> Tensor:
        """How many labels count in the loss."""
        return (self.labels != NOT_COUNTED).sum()

    def bounds(self) -> Tensor | None:
        """int32, beside the tokens: where each document starts among all of them, and then their number."""
        if self.documents is None:
            return None
        offsets = itertools.accumulate(itertools.chain.from_iterable(self.documents), initial=0)
        return _sent(torch.tensor(list(offsets), dtype=torch.int32), self.tokens.device)


def _sent(values: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        values = values.contiguous().pin_memory()
    return values.to(device, non_blocking=True)
