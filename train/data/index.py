"""What one pass over a stream of tokens records: a manifest, a checksum a block, and the documents."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveInt

from .errors import DataError
from .tokenizer import Vocabulary

MANIFEST = "fp8dist-tokens.json"
FORMAT_VERSION = 1
EXAMPLES_FORMAT_VERSION = 2
"""So that a release which would train on the prompts too refuses the folder."""
CHECKSUMS = "checksums.table"
DOCUMENTS = "documents.table"
TOKENS_PER_BLOCK = 1 << 12
CHECKSUM = np.dtype("<u4")
DOCUMENT = np.dtype([("end", "<u8"), ("key", "<u8")])
"""Equal documents have equal keys: a length above a CRC-32 of the ids."""


class ExampleFacts(BaseModel):
    counted_tokens: PositiveInt
    table_sha256: str
    template: str
    """A digest of the tokenizer's chat template."""


class Manifest(BaseModel):
    """Every later release must open this. A new field needs a default; a new meaning, a new version."""

    format_version: int
    dtype: Literal["<u2", "<u4"]
    tokens: PositiveInt
    tokens_per_shard: PositiveInt | None
    """None if the tokens lie in other files, which a table of spans points into."""
    sha256: str
    source: str
    tokenizer: str
    vocabulary_digest: str
    largest_token: int
    largest_token_origin: str
    documents: PositiveInt | None = None
    """None if the folder has no tables."""
    files: int | None = None
    skipped_rows: int | None = None
    examples: ExampleFacts | None = None
    """Set if the documents are examples to fine-tune on. `sha256` then covers what counts as well."""

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(self.model_dump(), indent=2))


class Run(NamedTuple):
    """The next tokens of a stream."""

    origin: str
    ids: np.ndarray
    ends: Sequence[int]
    """The offsets in `ids` at which a document ends. One may have begun in an earlier run."""
    skipped_rows: int = 0


def write_tables(
    folder: Path,
    runs: Iterable[Run],
    source: str,
    vocabulary: Vocabulary,
    keep: Callable[[np.ndarray], None] | None = None,
    **fields: Any,
) -> Manifest:
    """Takes in all `runs`, and returns their manifest, which the caller writes. `keep` gets the ids."""
    whole, tokens, documents, skipped, largest, largest_origin = hashlib.sha256(), 0, 0, 0, -1, ""
    blocks, keys = _Checksums(), _Checksums()
    with (folder / CHECKSUMS).open("wb") as block_file, (folder / DOCUMENTS).open("wb") as document_file:

        def record(ids: np.ndarray, block_ends: Sequence[int], document_ends: Sequence[int]) -> None:
            nonlocal documents
            whole.update((stored := np.ascontiguousarray(ids, vocabulary.dtype)).data)
            if keep:
                keep(stored)
            block_file.write(np.array([crc for _, _, crc in blocks.cut(stored, block_ends)], CHECKSUM).data)
            # At one width, so that the keys of two sources can be compared.
            found = keys.cut(np.ascontiguousarray(ids, "<u4"), document_ends)
            rows = [(end, length % (1 << 32) << 32 | crc) for end, length, crc in found]
            document_file.write(np.array(rows, DOCUMENT).tobytes())
            documents += len(rows)

        for origin, ids, ends, skipped_rows in runs:
            top, bottom = int(ids.max(initial=0)), int(ids.min(initial=0)) if ids.dtype.kind == "i" else 0
            if top >= vocabulary.size or bottom < 0:
                raise vocabulary.refusal(origin, bottom or top)
            if len(ids) and top > largest:
                largest, largest_origin = top, origin
            record(ids, range(-tokens % TOKENS_PER_BLOCK, len(ids) + 1, TOKENS_PER_BLOCK), ends)
            tokens, skipped = tokens + len(ids), skipped + skipped_rows
        record(np.empty(0, vocabulary.dtype), [0], [0])
    if not tokens:
        raise DataError(f"The corpus is empty: there is no text in {source}.")
    return Manifest(
        format_version=FORMAT_VERSION,
        dtype=vocabulary.dtype,
        tokens=tokens,
        sha256=whole.hexdigest(),
        source=source,
        tokenizer=vocabulary.tokenizer,
        vocabulary_digest=vocabulary.digest,
        largest_token=largest,
        largest_token_origin=largest_origin,
        documents=documents,
        skipped_rows=skipped,
        **fields,
    )


class _Checksums:
    """Of consecutive stretches of a stream that arrives in pieces."""

    def __init__(self) -> None:
        self._position = self._start = self._crc = 0

    def cut(self, ids: np.ndarray, ends: Sequence[int]) -> list[tuple[int, int, int]]:
        """The end, length and CRC-32 of each stretch that ends in this piece, unless it is empty."""
        found, view, taken = [], ids.data, 0
        for offset in ends:
            if (end := self._position + offset) > self._start:
                found.append((end, end - self._start, zlib.crc32(view[taken:offset], self._crc)))
                self._start, self._crc, taken = end, 0, offset
        self._crc = zlib.crc32(view[taken:], self._crc)
        self._position += len(ids)
        return found
