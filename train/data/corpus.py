"""The training and validation data of a config, ready to be served."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .cache import cache_of
from .config import DataConfig
from .errors import DataError
from .formats import FLAT_FORMATS
from .overlap import refuse_shared_documents, refuse_shared_files, shared_share
from .shards import TokenShards
from .sources import Files, Source, find_source, standard_library
from .store import Store
from .tokenizer import Tokenizer, digest, load_tokenizer


@dataclass(frozen=True)
class Corpus:
    training: list[TokenShards]
    weights: list[float]
    validation: TokenShards | None
    tokenizer: Tokenizer
    overlap: float = 0.0
    """The share of validation tokens in documents that training has too."""

    @property
    def has_validation(self) -> bool:
        return self.validation is not None

    @property
    def known_tokenizer(self) -> Tokenizer | None:
        """None if the ids are beyond the default tokenizer's, and so of one that was never named."""
        largest = max(shards.manifest.largest_token for shards in self.training)
        return self.tokenizer if largest < self.tokenizer.vocab_size else None

    @property
    def tokens(self) -> int:
        """Training tokens in all sources."""
        return sum(shards.manifest.tokens for shards in self.training)

    @property
    def fingerprint(self) -> str:
        """Identifies the training tokens and their mixture. Moving or touching a file leaves it as it is."""
        return fingerprint([shards.manifest.sha256 for shards in self.training], self.weights)

    def describe(self, epochs: Sequence[float]) -> str:
        """What each source holds, and where its tables are. `epochs` is for the training sources."""
        lines = [
            _describe(
                "Training",
                shards,
                f"; the run makes {passes:,.{'3g' if passes < 100 else '0f'}} epochs of it",
            )
            for shards, passes in zip(self.training, epochs, strict=True)
        ]
        if self.validation:
            shared = f"; {self.overlap:.2%} of it is training data too" if self.overlap else ""
            lines.append(_describe("Validation", self.validation, shared))
        return "\n".join(lines)


def _describe(split: str, shards: TokenShards, remark: str) -> str:
    manifest = shards.manifest
    counts = {
        "file": manifest.files,
        "example" if manifest.examples else "document": manifest.documents,
        "skipped row": manifest.skipped_rows,
        "token": manifest.tokens,
    }
    listed = ", ".join(
        f"{noun}s not recorded" if count is None else f"{count:,} {noun}{'s' * (count != 1)}"
        for noun, count in counts.items()
    )
    if manifest.examples:
        listed += f", of which {manifest.examples.counted_tokens:,} count in the loss"
    return f"{split} data: {listed}{remark}\n  from {manifest.source}, prepared in {str(shards.folder)!r}"


def fingerprint(hashes: Sequence[str], weights: Sequence[float]) -> str:
    return digest([hashes, weights])


def prepare(config: DataConfig, model_vocab_size: int = 0) -> Corpus:
    """Opens the corpus, first tokenising or indexing whatever is new or has changed.

    All ranks may call this at once, with no process group: one works, and the others wait on a file lock.
    """
    sources, held_out, cache = config.training_sources(), config.validation_source(), cache_of(config)
    if not sources and not config.standard_library:
        raise DataError(
            "There is no training data. Set data.path, data.dataset or data.sources. For a trial on "
            "Python's own sources, pass --data.standard_library true."
        )
    tokenizer = load_tokenizer(config.tokenizer)
    store = Store(cache, tokenizer, tokenizer.vocabulary(model_vocab_size))
    try:
        # Everything is located first, so that a wrong path does not wait for hours of tokenising.
        training = [find_source(source) for source in sources]
        validation = find_source(held_out, held_out=True) if held_out else None
        if not sources:
            modules, held_out_modules = standard_library()
            training, validation = [modules], validation or held_out_modules
        _refuse_idle_formats([*training, validation])
        if validation and not config.allow_overlap:
            refuse_shared_files(training, validation)
        held_out_shards = store.open(validation) if validation else None
        shards = [store.open(source) for source in training]
        overlap = shared_share(shards, held_out_shards, cache) if held_out_shards else 0.0
    except OSError as error:
        raise DataError(f"Cannot prepare the data in {str(cache)!r} (data.cache_dir): {error}") from error
    _refuse_bytes_beside_ids([*shards, held_out_shards], tokenizer)
    if config.mask_documents:
        for source, opened in zip(training, shards, strict=True):
            _refuse_unknown_bounds(source, opened, store)
    if held_out_shards and not config.allow_overlap:
        refuse_shared_documents(overlap, held_out_shards)
    return Corpus(shards, [source.weight for source in sources] or [1.0], held_out_shards, tokenizer, overlap)


def _refuse_bytes_beside_ids(sources: Sequence[TokenShards | None], tokenizer: Tokenizer) -> None:
    """Ids need no tokenizer to be named, but text beside them would then be cut into bytes."""
    manifests = [shards.manifest for shards in sources if shards]
    foreign = [each.source for each in manifests if each.largest_token >= tokenizer.vocab_size]
    as_bytes = [each.source for each in manifests if each.largest_token == tokenizer.eos_id]
    if foreign and as_bytes:
        raise DataError(
            f"{as_bytes[0]} is read as bytes, and {foreign[0]} holds the ids of another tokenizer. "
            "Set data.tokenizer to that one."
        )


def _refuse_unknown_bounds(source: Source, shards: TokenShards, store: Store) -> None:
    """Flat files in which the end id never occurs would be masked as one document each."""
    if not isinstance(source, Files) or any(file.format not in FLAT_FORMATS for file in source.files):
        return
    manifest, last = shards.manifest, np.empty(1, np.int64)
    shards.read_into(last, manifest.tokens - 1)
    if len(shards.documents) <= len(source.files) and last[0] != (end_id := store.end_id(source)):
        raise DataError(
            f"data.mask_documents needs to know where documents end in {manifest.source}"
            + (". Set data.tokenizer or" if end_id is None else f", and none ends with id {end_id}. Set")
            + " data.document_end_id."
        )


def _refuse_idle_formats(sources: Sequence[Source | None]) -> None:
    listed = [source for source in sources if isinstance(source, Files)]
    in_use = {file.format for source in listed for file in source.files}
    for source in listed:
        if source.config.format and source.config.format not in in_use:
            file = source.files[0]
            raise DataError(
                f"The format is set to {source.config.format}, but {file.origin} is {file.format} by its "
                "name. Remove the setting, or rename the file."
            )
