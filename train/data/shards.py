"""Tokens on disk, read as one long array: our own shards, or spans of other files. Every read is checked."""

import bisect
import json
import os
import weakref
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from .errors import DataError
from .index import (
    CHECKSUM,
    CHECKSUMS,
    DOCUMENT,
    DOCUMENTS,
    EXAMPLES_FORMAT_VERSION,
    MANIFEST,
    TOKENS_PER_BLOCK,
    Manifest,
    Run,
    write_tables,
)
from .tokenizer import Vocabulary

TOKENS_PER_SHARD = 1 << 30
SPANS = "spans.table"
SPAN = np.dtype([("start", "<i8"), ("file", "<i4"), ("dtype", "S4"), ("offset", "<i8")])
"""From token `start` up to the next span's, ids lie side by side in a file, from byte `offset` on."""
_SPOT_CHECKS = 512


def write_shards(
    folder: Path, runs: Iterable[Run], source: str, files: int | None, vocabulary: Vocabulary
) -> None:
    """Fills an empty folder with one stream of little-endian ids, cut into equal files."""
    count = 0

    def append(ids: np.ndarray) -> None:
        nonlocal count
        while len(ids):
            index, offset = divmod(count, TOKENS_PER_SHARD)
            part, ids = np.split(ids, [TOKENS_PER_SHARD - offset])
            with _shard_path(folder, index).open("ab") as shard:
                shard.write(part.data)
            count += len(part)

    manifest = write_tables(
        folder, runs, source, vocabulary, append, files=files, tokens_per_shard=TOKENS_PER_SHARD
    )
    manifest.write(folder)


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields["format_version"] > EXAMPLES_FORMAT_VERSION:
            raise DataError(
                f"{str(folder)!r} has shard format {fields['format_version']}, and this release reads "
                f"up to {EXAMPLES_FORMAT_VERSION}. Upgrade fp8dist, or prepare the data again."
            )
        return Manifest.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{type(error).__name__}: {error}") from error


def shard_files(folder: Path, manifest: Manifest) -> list[Path]:
    if manifest.tokens_per_shard is None:
        raise DataError(f"{str(folder)!r} only points to the tokens in {manifest.source}. Give that path.")
    paths = []
    for index, start in enumerate(range(0, manifest.tokens, manifest.tokens_per_shard)):
        paths.append(_shard_path(folder, index))
        _check_size(paths[-1], manifest.dtype, min(manifest.tokens_per_shard, manifest.tokens - start))
    return paths


def damaged(folder: Path, cause: str) -> DataError:
    return DataError(
        f"The shards in {str(folder)!r} are damaged ({cause}). "
        "Restore the folder, or delete it and prepare again."
    )


class TokenShards:
    """A prepared folder. With `files`, it holds only tables, and the tokens lie in those."""

    def __init__(self, folder: Path, files: Sequence[Path] | None = None) -> None:
        self.folder = folder
        self.manifest = manifest = read_manifest(folder)
        if files is None:
            files = shard_files(folder, manifest)
            starts = range(0, manifest.tokens, manifest.tokens_per_shard or 1)
            self._spans = np.array([(at, file, manifest.dtype, 0) for file, at in enumerate(starts)], SPAN)
        else:
            self._spans = self._table(SPANS, SPAN)
        self.files = paths = files
        self._checksums = self._table(CHECKSUMS, CHECKSUM, -(-manifest.tokens // TOKENS_PER_BLOCK))
        self.documents = self._table(DOCUMENTS, DOCUMENT, manifest.documents)
        if self.documents["end"][-1] != manifest.tokens:
            raise damaged(folder, f"{DOCUMENTS} does not end with the tokens")
        self._open = lru_cache(maxsize=128)(lambda file: _OpenFile(paths[file]))
        # Large damage then shows before the run, not hours into it, at a cost that does not grow.
        firsts = self._spans["start"][:: -(-len(self._spans) // _SPOT_CHECKS)] // TOKENS_PER_BLOCK
        spread = np.linspace(0, len(self._checksums) - 1, _SPOT_CHECKS).round()
        for block in np.union1d(firsts, spread):
            self.read_into(np.empty(1, np.int64), int(block) * TOKENS_PER_BLOCK)

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Reads whole blocks, and compares each with its checksum."""
        if not 0 <= start <= self.manifest.tokens - len(out):
            raise IndexError(f"{len(out)} tokens from {start} on, of {self.manifest.tokens}")
        first, skip = divmod(start, TOKENS_PER_BLOCK)
        stop = min(-(-(start + len(out)) // TOKENS_PER_BLOCK) * TOKENS_PER_BLOCK, self.manifest.tokens)
        ids = self._read(start - skip, stop)
        for block, at in enumerate(range(0, len(ids), TOKENS_PER_BLOCK), first):
            if zlib.crc32(ids[at : at + TOKENS_PER_BLOCK].data) != self._checksums[block]:
                raise self._changed(block * TOKENS_PER_BLOCK)
        out[:] = ids[skip : skip + len(out)]

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The positions above `start` and below `stop` at which a document begins."""
        ends = self.documents["end"]
        first = bisect.bisect_right(ends, start)
        last = bisect.bisect_left(ends, stop, first)
        rows = self.documents[max(first - 1, 0) : last + 1]
        lengths = rows["key"] >> 32
        if not np.array_equal(np.diff(rows["end"]) % (1 << 32), lengths[1:]) or not rows["end"].all():
            raise damaged(self.folder, f"{DOCUMENTS} is inconsistent near token {start}")
        return ends[first:last].astype(np.int64)

    def _read(self, start: int, stop: int) -> np.ndarray:
        ids, starts = np.empty(stop - start, self.manifest.dtype), self._spans["start"]
        position, span = start, bisect.bisect_right(starts, start) - 1
        try:
            while position < stop:
                first, file, code, offset = self._spans[span].item()
                span, dtype = span + 1, np.dtype(code.decode())
                end = min(int(starts[span]), stop) if span < len(starts) else stop
                offset += (position - first) * dtype.itemsize
                ids[position - start : end - start] = self._open(file).read(dtype, end - position, offset)
                position = end
        except (OSError, ValueError, TypeError, IndexError) as error:
            raise self._changed(position, f" ({error})") from error
        return ids

    def _changed(self, start: int, cause: str = "") -> DataError:
        spans = (
            bisect.bisect_right(self._spans["start"], at) for at in (start, start + TOKENS_PER_BLOCK - 1)
        )
        files = dict.fromkeys(repr(str(self.files[self._spans["file"][span - 1]])) for span in spans)
        return DataError(
            f"{' or '.join(files)} is damaged: the tokens from {start:,} on are not those that were "
            f"prepared{cause}. Restore the file, or delete {str(self.folder)!r} and prepare again."
        )

    def _table(self, name: str, dtype: np.dtype, rows: int | None = None) -> np.ndarray:
        if rows is not None:
            _check_size(self.folder / name, dtype, rows)
        try:
            return np.memmap(self.folder / name, dtype, mode="r").view(np.ndarray)
        except (OSError, ValueError) as error:
            raise damaged(self.folder, f"{name}: {error}") from error


class _OpenFile:
    """Read and not mapped: a file that is cut short then raises, where a map would kill the process."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, dtype: np.dtype, count: int, offset: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._descriptor, count * dtype.itemsize, offset), dtype, count)


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"{index:05d}.bin"


def _check_size(path: Path, dtype: np.dtype | str, count: int) -> None:
    if not path.exists():
        raise damaged(path.parent, f"{path.name} is missing")
    if (actual := path.stat().st_size) != (expected := np.dtype(dtype).itemsize * count):
        raise damaged(path.parent, f"{path.name} has {actual} bytes, not {expected}")
