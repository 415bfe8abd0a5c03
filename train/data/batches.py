"""Serves the batch of any step, with no state to save."""

import itertools
from collections.abc import Generator
from typing import Literal

import numpy as np
import torch

from ..batch import Batch
from .background import read_ahead
from .corpus import Corpus
from .errors import DataError
from .order import Mixture, shuffled


class Batches:
    """One data-parallel rank's rows of each global batch. Steps count from 0.

    A sample is `seq_len + 1` tokens: the inputs are `[:-1]` and the targets `[1:]`. Each source is
    shuffled afresh for each of its epochs. Validation ignores the seed, so that runs can be compared.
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
    ) -> None:
        if seq_len < 1 or global_batch < 1 or not 0 <= dp_rank < dp_size:
            raise ValueError(f"Impossible batch: {seq_len=}, {global_batch=}, {dp_rank=}, {dp_size=}")
        if global_batch % dp_size:
            raise DataError(f"A global batch of {global_batch} cannot be split over {dp_size} ranks.")
        if split == "train":
            self._sources, self._mixture, self._seed = corpus.training, Mixture(corpus.weights), seed
        elif split != "validation":
            raise ValueError(f'split must be "train" or "validation", not {split!r}')
        elif corpus.validation is None:
            raise DataError("There is no validation data. Set data.validation_path.")
        else:
            self._sources, self._mixture, self._seed = [corpus.validation], Mixture([1]), 0

        for manifest in (shards.manifest for shards in self._sources):
            if manifest.largest_token >= vocab_size:
                raise DataError(
                    f"{manifest.largest_token_origin} holds token {manifest.largest_token}, beyond the "
                    f"model's vocabulary of {vocab_size}. The tokenizer {manifest.tokenizer!r} needs "
                    f"a vocabulary of {corpus.tokenizer.vocab_size}."
                )
            if manifest.tokens <= seq_len:
                raise DataError(
                    f"There are {manifest.tokens} tokens in {manifest.source}, and one sample needs "
                    f"{seq_len + 1}. Add text, or shorten the sequence."
                )
        self._seq_len, self._global_batch = seq_len, global_batch
        rows = global_batch // dp_size
        self._rows = range(dp_rank * rows, (dp_rank + 1) * rows)
        self._epoch_sizes = [(shards.manifest.tokens - 1) // seq_len for shards in self._sources]

    @property
    def samples(self) -> int:
        """Distinct samples in all sources together."""
        return sum(self._epoch_sizes)

    def epochs(self, steps: int) -> list[float]:
        """How often a run of so many steps goes through each source."""
        taken = self._mixture.counts(steps * self._global_batch)
        return [count / size for count, size in zip(taken, self._epoch_sizes, strict=True)]

    def at(self, step: int) -> Batch:
        return Batch.from_rows(self.rows_at(step))

    def rows_at(self, step: int) -> torch.Tensor:
        """int64, on the CPU, of shape [global_batch // dp_size, seq_len + 1]."""
        if step < 0:
            raise ValueError(f"Steps count from 0, not {step}")
        batch = np.empty((len(self._rows), self._seq_len + 1), dtype=np.int64)
        for out, row in zip(batch, self._rows, strict=True):
            source, taken = self._mixture.locate(step * self._global_batch + row)
            shards, epoch_size = self._sources[source], self._epoch_sizes[source]
            epoch, index = divmod(taken, epoch_size)
            sample = shuffled(index, epoch_size, key=f"{self._seed}/{source}/{epoch}")
            shards.read_into(out, start=sample * self._seq_len)
        return torch.from_numpy(batch)

    def prefetch(self, start_step: int) -> Generator[Batch, None, None]:
        """`at(start_step)`, `at(start_step + 1)` and so on without end, read ahead on a thread."""
        return read_ahead(map(self.at, itertools.count(start_step)), depth=2)
