"""The batches that a config describes."""

from functools import partial
from typing import NamedTuple

from ..config import Config
from ..data import Batches, Corpus, prepare


class Feed(NamedTuple):
    corpus: Corpus
    training: Batches
    validation: Batches | None

    def summary(self, batches: int) -> str:
        """For a run that reads so many batches in all."""
        lines = [self.corpus.describe(self.training.epochs(batches)), *self.training.describe()]
        return "\n".join(lines + (self.validation.describe() if self.validation else []))


def open_feed(config: Config, dp_rank: int = 0, dp_size: int = 1) -> Feed:
    """Prepares the data if need be, and refuses any that the model or the sequence length does not fit."""
    corpus = prepare(config.data, config.model.vocab_size)
    batches = partial(
        Batches,
        corpus,
        seq_len=config.training.seq_len,
        global_batch=config.training.global_batch,
        seed=config.training.seed,
        dp_rank=dp_rank,
        dp_size=dp_size,
        vocab_size=config.model.vocab_size,
        mask_documents=config.data.mask_documents,
    )
    training = batches(split="train")
    validation = batches(split="validation") if corpus.has_validation else None
    return Feed(corpus, training, validation)
