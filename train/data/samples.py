"""The sequences of one source: windows on its text, or its examples, packed whole."""

import numpy as np

from .errors import DataError
from .example_shards import ExampleShards
from .order import shuffled
from .packing import Packing
from .shards import TokenShards


class Windows:
    def __init__(self, shards: TokenShards, seq_len: int, finds_documents: bool) -> None:
        manifest = shards.manifest
        if manifest.tokens <= seq_len:
            raise DataError(
                f"There are {manifest.tokens} tokens in {manifest.source}, and one sample needs "
                f"{seq_len + 1}. Add text, or shorten the sequence."
            )
        self._shards, self._seq_len, self._finds_documents = shards, seq_len, finds_documents

    def __len__(self) -> int:
        return (self._shards.manifest.tokens - 1) // self._seq_len

    def fill(self, sample: int, key: str, ids: np.ndarray, counted: np.ndarray) -> list[int]:
        """Writes `seq_len + 1` ids, and whether each counts. Returns where in them later documents start."""
        first = sample * self._seq_len
        self._shards.read_into(ids, start=first)
        counted[:] = True
        if not self._finds_documents:
            return []
        starts = self._shards.document_starts(first, first + len(ids)) - first
        counted[starts] = False  # Another document's end does not predict it.
        return starts.tolist()


class PackedExamples:
    """Every epoch has the same lengths side by side, and deals the examples of each length out afresh."""

    def __init__(self, shards: TokenShards, seq_len: int) -> None:
        self._examples, self._source = ExampleShards(shards, seq_len), shards.manifest.source
        self._counts, self._seq_len = self._examples.counts.tolist(), seq_len
        self._packing = Packing(self._counts, seq_len)
        if not len(self):
            raise DataError(
                f"No answer in {self._source} begins within {seq_len} tokens. Raise training.seq_len: "
                f"the longest example has {self._examples.longest:,}."
            )

    def __len__(self) -> int:
        return len(self._packing)

    def fill(self, sample: int, key: str, ids: np.ndarray, counted: np.ndarray) -> list[int]:
        """As `Windows.fill`, into zeros. Those left at the end are a document in which nothing counts."""
        start, starts = 0, []
        for places, number in self._packing[sample]:
            dealt = shuffled(number, self._counts[places], f"{key}/{places}")
            for out, values in zip((ids, counted), self._examples.read(places, dealt), strict=True):
                out[start : start + len(values)] = values
            starts.append(start := start + places)
        return starts

    def describe(self) -> str:
        left_out, seq_len = self._counts[0], self._seq_len
        full = sum(places * count for places, count in enumerate(self._counts)) / (len(self) * seq_len)
        text = f"The examples in {self._source} fill {full:.1%} of {len(self):,} sequence(s)"
        if too_long := self._examples.too_long:
            text += (
                f"\n  {too_long:,} of {sum(self._counts):,} are longer than training.seq_len ({seq_len:,}), "
                f"up to {self._examples.longest:,} tokens: {too_long - left_out:,} lose their end, and "
                f"{left_out:,} are left out since no answer begins in time"
            )
        return text
