"""Serves the batch of any step, with no state to save."""

import itertools
from collections.abc import Generator, Iterator
from typing import Literal

import numpy as np
import torch

from ..batch import NOT_COUNTED, Batch
from .background import read_ahead
from .corpus import Corpus
from .errors import DataError
from .order import Mixture, shuffled
from .samples import PackedExamples, Windows


class Batches:
    """One data-parallel rank's rows of each global batch. Steps count from 0.

    A sample is `seq_len + 1` tokens: the inputs are `[:-1]` and the targets `[1:]`. Each source is
    shuffled afresh for each of its epochs. Validation ignores the seed, so that runs can be compared.
    Unless `mask_documents` says otherwise, documents are kept apart if any source holds examples.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        seq_len: int,
        global_batch: int,
        seed: int,
        dp_rank: int,
        dp_size: int,
        vocab_size: int,
        split: Literal["train", "validation"] = "train",
        mask_documents: bool | None = None,
    ) -> None:
        if seq_len < 1 or global_batch < 1 or not 0 <= dp_rank < dp_size:
            raise ValueError(f"Impossible batch: {seq_len=}, {global_batch=}, {dp_rank=}, {dp_size=}")
        if global_batch % dp_size:
            raise DataError(f"A global batch of {global_batch} cannot be split over {dp_size} ranks.")
        if split == "train":
            sources, self._mixture, self._seed = corpus.training, Mixture(corpus.weights), seed
        elif split != "validation":
            raise ValueError(f'split must be "train" or "validation", not {split!r}')
        elif corpus.validation is None:
            raise DataError("There is no validation data. Set data.validation_path.")
        else:
            sources, self._mixture, self._seed = [corpus.validation], Mixture([1]), 0

        for manifest in (shards.manifest for shards in sources):
            if manifest.largest_token >= vocab_size:
                raise DataError(
                    f"{manifest.largest_token_origin} holds token {manifest.largest_token}, beyond the "
                    f"model's vocabulary of {vocab_size}. The tokenizer {manifest.tokenizer!r} needs "
                    f"a vocabulary of {corpus.tokenizer.vocab_size}."
                )
        if mask_documents is None:
            mask_documents = any(shards.manifest.examples for shards in (*corpus.training, *sources))
        self._masks_documents = mask_documents
        self._sources = [
            PackedExamples(shards, seq_len)
            if shards.manifest.examples
            else Windows(shards, seq_len, mask_documents)
            for shards in sources
        ]
        self._is_single_pass = split == "validation" and isinstance(self._sources[0], PackedExamples)
        self._seq_len, self._global_batch = seq_len, global_batch
        rows = global_batch // dp_size
        self._rows = range(dp_rank * rows, (dp_rank + 1) * rows)
        self._epoch_sizes = [len(source) for source in self._sources]

    @property
    def samples(self) -> int:
        """Distinct samples in all sources together."""
        return sum(self._epoch_sizes)

    def epochs(self, steps: int) -> list[float]:
        """How often a run of so many steps goes through each source."""
        taken = self._mixture.counts(steps * self._global_batch)
        return [count / size for count, size in zip(taken, self._epoch_sizes, strict=True)]

    def describe(self) -> list[str]:
        """How each source of examples fits into sequences."""
        return [source.describe() for source in self._sources if isinstance(source, PackedExamples)]

    def at(self, step: int) -> Batch:
        ids, counted, starts = self._read(step)
        labels = np.where(counted[:, 1:], ids[:, 1:], NOT_COUNTED)
        lengths = (np.diff(sorted({0, *row, self._seq_len})).tolist() for row in starts)
        documents = list(lengths) if self._masks_documents else None
        return Batch(torch.from_numpy(ids[:, :-1]), torch.from_numpy(labels), documents)

    def rows_at(self, step: int) -> torch.Tensor:
        """int64, on the CPU, of shape [global_batch // dp_size, seq_len + 1]."""
        return torch.from_numpy(self._read(step)[0])

    def first(self, steps: int) -> Iterator[Batch]:
        """Held-out examples count once each, so they may end sooner."""
        if self._is_single_pass:
            steps = min(steps, -(-self.samples // self._global_batch))
        return map(self.at, range(steps))

    def _read(self, step: int) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
        """The ids, whether each counts, and for each row where its later documents start."""
        if step < 0:
            raise ValueError(f"Steps count from 0, not {step}")
        ids = np.zeros((len(self._rows), self._seq_len + 1), np.int64)
        counted = np.zeros_like(ids, bool)
        starts: list[list[int]] = []
        for place, row in enumerate(self._rows):
            number, taken = self._mixture.locate(step * self._global_batch + row)
            source = self._sources[number]
            epoch, index = divmod(taken, len(source))
            key = f"{self._seed}/{number}/{epoch}"
            if epoch and self._is_single_pass:
                starts.append([])
            else:
                starts.append(source.fill(shuffled(index, len(source), key), key, ids[place], counted[place]))
        return ids, counted, starts

    def prefetch(self, start_step: int) -> Generator[Batch, None, None]:
        """`at(start_step)`, `at(start_step + 1)` and so on without end, read ahead on a thread."""
        return read_ahead(map(self.at, itertools.count(start_step)), depth=2)
