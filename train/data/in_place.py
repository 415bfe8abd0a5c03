"""Indexes tokens where they lie: one pass writes the tables, and nothing is copied."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DataError
from .index import Manifest, Run, write_tables
from .readers import explaining
from .shards import SPAN, SPANS, damaged, shard_files
from .token_files import Span
from .tokenizer import Vocabulary

_CHUNK = 1 << 20
_TOO_MANY_ZEROS = 1 << 12

Layout = tuple[Path, Iterable[Span]]


def scan(
    folder: Path, layouts: Iterable[Layout], end_id: int | None, on_bytes_read: Callable[[int], object]
) -> Iterator[Run]:
    """The tokens of each file, while it writes the table of their spans.

    Where a format has no documents, `end_id` ends one, or else the file's end does.
    """
    position = 0
    with (folder / SPANS).open("wb") as table:
        for number, (path, spans) in enumerate(layouts):
            origin = repr(str(path))
            for span in spans:
                if span.tokens:
                    table.write(np.array((position, number, span.dtype.str, span.offset), SPAN).tobytes())
                for run in _runs(path, origin, span, end_id):
                    yield run
                    on_bytes_read(run.ids.nbytes)
                position += span.tokens


def without_holes(runs: Iterable[Run]) -> Iterator[Run]:
    """A writer that was stopped, or a failed copy, leaves zeros. As token 0 they would be trained on."""
    for run in runs:
        whole = run.ids[: len(run.ids) // _TOO_MANY_ZEROS * _TOO_MANY_ZEROS].reshape(-1, _TOO_MANY_ZEROS)
        if not whole.any(axis=1).all() or (len(run.ids) >= 16 and not run.ids.any()):
            raise DataError(
                f"{run.origin} holds a long stretch of zeros, so it is unfinished, damaged or padded. "
                "Write it again."
            )
        yield run


def index_shards(
    folder: Path,
    shards: Path,
    manifest: Manifest,
    end_id: int,
    on_bytes_read: Callable[[int], object],
    **fields: Any,
) -> None:
    """Writes the tables for a folder of shards that has none, once they have matched their hash."""
    dtype = np.dtype(manifest.dtype)
    layouts = [
        (path, [Span(0, dtype, path.stat().st_size // dtype.itemsize)])
        for path in shard_files(shards, manifest)
    ]
    any_id = Vocabulary(1 << 8 * dtype.itemsize, manifest.tokenizer, manifest.vocabulary_digest)
    runs = scan(folder, layouts, end_id, on_bytes_read)
    found = write_tables(folder, runs, manifest.source, any_id, tokens_per_shard=None)
    has_hash = len(manifest.sha256) == len(found.sha256)
    if (has_hash and found.sha256 != manifest.sha256) or found.largest_token > manifest.largest_token:
        raise damaged(shards, "its tokens do not match their SHA-256")
    manifest.model_copy(update={"tokens_per_shard": None, "documents": found.documents, **fields}).write(
        folder
    )


def _runs(path: Path, origin: str, span: Span, end_id: int | None) -> Iterator[Run]:
    known = [span.tokens] if span.ends is None and end_id is None else span.ends
    for start in range(0, max(span.tokens, 1), _CHUNK):
        count = min(_CHUNK, span.tokens - start)
        with explaining(origin):
            ids = np.fromfile(path, span.dtype, count, offset=span.offset + start * span.dtype.itemsize)
        if known is None:
            ends = (np.flatnonzero(ids == end_id) + 1).tolist()
        else:
            first = bisect.bisect_left(known, start)
            ends = [end - start for end in known[first : bisect.bisect_right(known, start + count)]]
        yield Run(origin, ids, ends, 0 if start else span.skipped_rows)
