"""Tokenises or indexes a source once, and opens the result."""

import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from .cache import cached, progress_bar
from .documents import encode, holds_ids
from .errors import DataError
from .example_rows import is_example, of_one_kind
from .example_shards import write_examples
from .example_tokens import ExampleEncoder
from .formats import TOKEN_FORMATS
from .in_place import index_shards, scan, without_holes
from .index import FORMAT_VERSION, write_tables
from .readers import Row, explaining
from .shards import TokenShards, read_manifest, shard_files, write_shards
from .sources import Files, HubDataset, Source
from .token_files import holds_plain_ids, spans
from .tokenizer import ByteTokenizer, Tokenizer, Vocabulary, digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Store:
    cache: Path
    tokenizer: Tokenizer
    vocabulary: Vocabulary

    def open(self, source: Source) -> TokenShards:
        if isinstance(source, Path):
            manifest = read_manifest(source)
            if manifest.vocabulary_digest != self.vocabulary.digest:
                raise DataError(
                    f"{str(source)!r} was prepared with the tokenizer {manifest.tokenizer!r}, "
                    f"whose vocabulary differs from that of data.tokenizer, {self.tokenizer.name!r}."
                )
            return self._open_shards(source, None)
        if isinstance(source, Files) and all(
            file.format in TOKEN_FORMATS or holds_plain_ids(file, source.config) for file in source.files
        ):
            return self._index(source)
        return self._open_shards(self._tokenise(source), source)

    def end_id(self, source: Files) -> int | None:
        """What ends a document in files that do not say."""
        given = source.config.document_end_id
        return self.vocabulary.end_id if given is None else given

    def _tokenise(self, source: Files | HubDataset) -> Path:
        def fill(folder: Path, on_bytes_read: Callable[[int], object]) -> None:
            source.check()
            items = of_one_kind(source.config, source.read(on_bytes_read))
            first = list(itertools.islice(items, 1))
            if first and is_example(source.config, first[0]):
                examples = ExampleEncoder(self.tokenizer).encode(
                    cast(Iterable[Row], itertools.chain(first, items))
                )
                write_examples(folder, examples, source.name, source.file_count(), self.tokenizer)
                return
            vocabulary = self.vocabulary if any(map(holds_ids, first)) else self.tokenizer.vocabulary()
            runs = encode(itertools.chain(first, items), self.tokenizer)
            write_shards(folder, runs, source.name, source.file_count(), vocabulary)

        rules, template = self.tokenizer.rules_digest, digest(self.tokenizer.chat_template)
        source.check(at_most=1)  # Shards of a row's text must not settle how it is read from then on.
        folder = self._cached(source, "Tokenising", rules, fill)
        # Only reading a source shows whether the template matters to it.
        examples = read_manifest(folder).examples
        if examples and examples.template != template:
            return self._cached(source, "Tokenising", [rules, template], fill)
        return folder

    def _index(self, source: Files) -> TokenShards:
        config, vocabulary = source.config, self.vocabulary
        bits = config.token_bits or (16 if vocabulary.dtype == "<u2" else 32)
        end_id = self.end_id(source)
        if bits == 8 and self.tokenizer.vocab_size > ByteTokenizer.vocab_size:
            raise DataError(f"The ids of {self.tokenizer.name!r} do not fit 8 bits. Check data.token_bits.")

        def fill(folder: Path, on_bytes_read: Callable[[int], object]) -> None:
            for file in source.files:  # Every header first.
                with explaining(file.origin):
                    next(spans(file, bits, config.text_column), None)
            layouts = ((file.path, spans(file, bits, config.text_column)) for file in source.files)
            runs = without_holes(scan(folder, layouts, end_id, on_bytes_read))
            if any(file.format == "bin" for file in source.files):
                known = vocabulary._replace(remedy=f" It was read as {bits}-bit ids: see data.token_bits.")
            else:
                known = vocabulary
            fields: dict[str, Any] = {"files": len(source.files), "tokens_per_shard": None}
            write_tables(folder, runs, source.name, known, **fields).write(folder)

        folder = self._cached(source, "Indexing", [bits, end_id, vocabulary.dtype, vocabulary.digest], fill)
        return TokenShards(folder, [file.path for file in source.files])

    def _open_shards(self, shards: Path, source: Files | HubDataset | None) -> TokenShards:
        """Shards with no tables get them in the cache, since their own folder may be read-only."""
        manifest = read_manifest(shards)
        if manifest.documents is not None:
            return TokenShards(shards)
        files = shard_files(shards, manifest)
        count = source.file_count() if isinstance(source, Files) else None

        def fill(folder: Path) -> None:
            if source:
                source.check()
            logger.info("Indexing %r", str(shards))
            with progress_bar("Indexing", sum(path.stat().st_size for path in files)) as progress:
                index_shards(folder, shards, manifest, self.tokenizer.eos_id, progress.update, files=count)

        key = ["tables", manifest.model_dump(exclude_none=True), count, self.tokenizer.eos_id]
        return TokenShards(cached(self.cache, key, fill), files)

    def _cached(
        self,
        source: Files | HubDataset,
        activity: str,
        rules: object,
        fill: Callable[[Path, Callable[[int], object]], None],
    ) -> Path:
        identity = source.identity()

        def fill_from_steady_source(folder: Path) -> None:
            logger.info("%s %s", activity, source.name)
            with progress_bar(activity, source.size_in_bytes()) as progress:
                fill(folder, progress.update)
            if source.identity() != identity:
                raise DataError(f"{source.name} changed while it was being read. Try again.")

        return cached(self.cache, [FORMAT_VERSION, identity, rules], fill_from_steady_source)
