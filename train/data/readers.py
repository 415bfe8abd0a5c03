"""Reads text, JSON Lines and Parquet files as a stream of passages, in bounded memory."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from .errors import DataError

PASSAGE_CHARACTERS = 1 << 16


class Passage(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    origin: str
    starts_document: bool
    ends_document: bool


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return pyarrow.input_stream(stream, compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_PARQUET = {".parquet", ".pq"}
# Read as plain text, these would train the model on their markup.
_REFUSED = {".csv", ".tsv", ".arrow", ".tar", ".tgz", ".zip"}
DATA_SUFFIXES = {".txt", *_JSON_LINES, *_PARQUET}


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ".jsonl" for "a.jsonl.gz"."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _DECOMPRESSORS else name).suffix


def read_file(path: Path, column: str, on_bytes_read: Callable[[int], object]) -> Iterator[Passage]:
    origin, suffix = repr(str(path)), format_suffix(path)
    if suffix in _REFUSED:
        raise DataError(f"{origin}: {suffix} files are not read. Convert to text, JSON Lines or Parquet.")
    try:
        with ExitStack() as stack:
            on_disk = stack.enter_context(path.open("rb"))
            stream: IO[bytes] = on_disk
            if decompress := _DECOMPRESSORS.get(path.suffix.lower()):
                stream = stack.enter_context(decompress(on_disk))
            if suffix in _PARQUET:
                if decompress:  # Parquet is read from its end, so it needs a file that can seek
                    unpacked = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, unpacked)
                    stream = unpacked
                passages = _read_parquet(stream, column, origin)
            else:
                text = stack.enter_context(io.TextIOWrapper(stream, encoding="utf-8-sig"))
                if suffix in _JSON_LINES:
                    passages = _read_json_lines(text, column, origin)
                else:
                    passages = _split_document(iter(lambda: text.read(PASSAGE_CHARACTERS), ""), origin)
            reported = 0
            for count, passage in enumerate(passages):
                yield passage
                if count % 64 == 0 and (position := on_disk.tell()) > reported:
                    on_bytes_read(position - reported)
                    reported = position
        on_bytes_read(path.stat().st_size - reported)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 30]
        raise DataError(f"{origin} is not UTF-8 ({error.reason} in {near!r}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {origin}: {error}") from error


def read_row(row: Mapping[str, object], column: str, origin: str, position: str) -> Iterator[Passage]:
    """One row is one document. A row whose text is null or blank yields nothing."""
    if column not in row:
        raise missing_column(f"{origin}, {position}", column, row)
    text = row[column]
    if text is None:
        return
    if not isinstance(text, str):
        raise DataError(f"{origin}, {position}: column {column!r} holds {type(text).__name__}, not text.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise DataError(f"{origin}, {position}: {half!r} is half of a surrogate pair, not text.") from error
    starts = range(0, len(text), PASSAGE_CHARACTERS)
    yield from _split_document((text[start : start + PASSAGE_CHARACTERS] for start in starts), origin)


def missing_column(place: str, column: str, present: Iterable[str]) -> DataError:
    return DataError(f"{place}: no column {column!r}, only {list(present)}. Set data.text_column.")


def _read_json_lines(lines: Iterable[str], column: str, origin: str) -> Iterator[Passage]:
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise DataError(
                f"{origin}, line {number}: broken JSON ({cause}). Each line must be one whole object."
            ) from error
        if not isinstance(row, dict):
            raise DataError(f"{origin}, line {number}: expected a JSON object, found {type(row).__name__}.")
        yield from read_row(row, column, origin, f"line {number}")


def _read_parquet(stream: IO[bytes], column: str, origin: str) -> Iterator[Passage]:
    import pyarrow.parquet

    try:
        # With a buffer and no pre-buffering, a row group is read a page at a time, however large it is.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        if column not in table.schema_arrow.names:
            raise missing_column(origin, column, table.schema_arrow.names)
        batches = table.iter_batches(batch_size=256, columns=[column], use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield from read_row(row, column, origin, f"row {number}")
    except pyarrow.ArrowException as error:
        raise DataError(f"Cannot read {origin} as Parquet: {error}") from error


def _split_document(chunks: Iterable[str], origin: str) -> Iterator[Passage]:
    """Cuts before a space that follows a word, where tokenizers split anyway."""
    pending, started = "", False
    for chunk in chunks:
        if pending:
            cut = len(pending[: max(pending.rfind(" "), 0)].rstrip(" "))
            while cut and pending[cut - 1].isspace():  # an indent: the run of white space must stay whole
                cut = max(pending.rfind(" ", 0, cut), 0)
            cut = cut or len(pending)
            yield Passage(pending[:cut], origin, not started, False)
            pending, started = pending[cut:], True
        pending += chunk
    if started or pending.strip():
        yield Passage(pending, origin, not started, True)
