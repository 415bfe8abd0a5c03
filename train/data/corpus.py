"""Tokenises each source once, into a cache that many processes may share."""

import itertools
import logging
import shutil
import socket
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from tqdm import tqdm

from ..files import sync
from .background import read_ahead
from .config import DataConfig, SourceConfig
from .errors import DataError
from .readers import Passage
from .shards import FORMAT_VERSION, MANIFEST, TokenShards, write_shards
from .sources import Files, TextSource, find_source, standard_library
from .tokenizer import Tokenizer, digest, load_tokenizer

logger = logging.getLogger(__name__)

_BATCH_CHARACTERS = 1 << 22
_BATCH_PASSAGES = 1 << 13


@dataclass(frozen=True)
class Corpus:
    training: list[TokenShards]
    weights: list[float]
    validation: TokenShards | None
    tokenizer: Tokenizer

    @property
    def has_validation(self) -> bool:
        return self.validation is not None

    @property
    def tokens(self) -> int:
        """Training tokens in all sources."""
        return sum(shards.manifest.tokens for shards in self.training)

    @property
    def fingerprint(self) -> str:
        """Identifies the training tokens and their mixture. Moving or touching a file leaves it as it is."""
        return digest([[shards.manifest.sha256 for shards in self.training], self.weights])

    def describe(self) -> str:
        """One line for each source: its size, and the folder of its shards."""
        parts = [("training", shards) for shards in self.training]
        parts += [("validation", self.validation)] if self.validation else []
        return "\n".join(
            f"{split}: {shards.manifest.tokens:,} tokens from {shards.manifest.source} in {shards.folder}"
            for split, shards in parts
        )


def prepare(config: DataConfig) -> Corpus:
    """Opens the corpus, first tokenising whatever is new or has changed.

    All ranks may call this at once, with no process group: one works, and the others wait on a file lock.
    """
    tokenizer = load_tokenizer(config.tokenizer)
    cache = Path(config.cache_dir or user_cache_path("fp8dist") / "tokens").expanduser()
    sources, held_out = config.training_sources(), config.validation_source()
    try:
        # Everything is located first, so that a wrong path does not wait for hours of tokenising.
        training = [_locate(source, tokenizer) for source in sources]
        validation = _locate(held_out, tokenizer) if held_out else None
        if not sources:
            modules, held_out_modules = standard_library()
            training, validation = [modules], validation or held_out_modules
        _warn_of_overlap(training, validation)
        return Corpus(
            validation=_open_or_tokenise(validation, tokenizer, cache) if validation else None,
            training=[_open_or_tokenise(source, tokenizer, cache) for source in training],
            weights=[source.weight for source in sources] or [1.0],
            tokenizer=tokenizer,
        )
    except OSError as error:
        raise DataError(f"Cannot prepare the data in {str(cache)!r} (data.cache_dir): {error}") from error


def _locate(config: SourceConfig, tokenizer: Tokenizer) -> TextSource | TokenShards:
    if config.path is None or not Path(config.path, MANIFEST).expanduser().exists():
        return find_source(config)
    shards = TokenShards(Path(config.path).expanduser())
    if shards.manifest.vocabulary_digest != tokenizer.vocabulary_digest:
        raise DataError(
            f"{config.path!r} was prepared with the tokenizer {shards.manifest.tokenizer!r}, "
            f"whose vocabulary differs from that of data.tokenizer, {tokenizer.name!r}."
        )
    return shards


def _warn_of_overlap(training: Iterable[object], validation: object) -> None:
    if isinstance(validation, Files):
        trained_on = {
            path.resolve() for source in training if isinstance(source, Files) for path in source.paths
        }
        if shared := [str(path) for path in validation.paths if path.resolve() in trained_on]:
            logger.warning("The validation loss will be too low: %r is training data as well.", shared[0])


def _open_or_tokenise(source: TextSource | TokenShards, tokenizer: Tokenizer, cache: Path) -> TokenShards:
    if isinstance(source, TokenShards):
        return source
    identity = source.identity()
    folder = cache / digest([FORMAT_VERSION, identity, tokenizer.rules_digest])[:24]
    if not folder.exists():
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are as private as their text
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _build(folder, source, identity, tokenizer)
    return TokenShards(folder)


def _build(folder: Path, source: TextSource, identity: object, tokenizer: Tokenizer) -> None:
    """The folder appears whole or not at all."""
    # Named by host, because some cluster file systems lock within a node only.
    partial = folder.with_name(f"{folder.name}.partial-{socket.gethostname()}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    logger.info("Tokenising %s into %s", source.name, folder)
    try:
        with tqdm(
            desc="Tokenising",
            total=source.size_in_bytes(),
            unit="B",
            unit_scale=True,
            delay=1,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        ) as progress:
            write_shards(partial, _encode(source.read(progress.update), tokenizer), source.name, tokenizer)
        if source.identity() != identity:
            raise DataError(f"{source.name} changed while it was being tokenised. Try again.")
        partial.rename(folder)
        sync(folder.parent)
    except OSError:
        if not folder.exists():  # else another node finished first
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for abandoned in folder.parent.glob(f"{folder.name}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)


def _encode(passages: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[tuple[str, np.ndarray]]:
    """Packs documents end to end. The next batch is read while the tokenizer works on this one."""
    opening = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id], dtype=np.uint32)
    closing = np.array([tokenizer.eos_id], dtype=np.uint32)
    for batch in read_ahead(_batches(passages), depth=1):
        encoded = zip(batch, tokenizer.encode([passage.text for passage in batch]), strict=True)
        for origin, group in itertools.groupby(encoded, key=lambda pair: pair[0].origin):
            parts = []
            for passage, ids in group:
                parts += [opening] * passage.starts_document + [ids] + [closing] * passage.ends_document
            yield origin, np.concatenate(parts)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
