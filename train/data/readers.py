"""Reads a file as a stream of rows, or as one long text, in bounded memory."""

import ast
import bz2
import csv
import gzip
import io
import json
import lzma
import mmap
import shutil
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

from .errors import DataError
from .formats import DataFile

PASSAGE_CHARACTERS = 1 << 16
_BATCH_ROWS = 256
_LONGEST_CELL = 1 << 26  # also what a quote that is never closed can take of memory
_ONE_A_LINE = "Each line must be one whole object, as to_json(orient='records', lines=True) writes."

Columns = Callable[[Sequence[str], str], list[str]]
"""Picks the columns to read from those present. Its second argument names the place, for an error."""


class Row(NamedTuple):
    fields: Mapping[str, Any]
    """The columns that were picked, in their order."""
    origin: str
    position: str

    def error(self, cause: str) -> DataError:
        return DataError(f"{self.origin}, {self.position}: {cause}")


class PlainText(NamedTuple):
    """A text file, whose chunks must be taken before the next item is."""

    chunks: Iterator[str]
    origin: str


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
_DIALECTS: dict[str, dict[str, Any]] = {
    "csv": {"delimiter": ","},
    "semicolon-csv": {"delimiter": ";"},
    "tsv": {"delimiter": "\t"},
    "raw-tsv": {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
}


def read_file(
    file: DataFile, columns: Columns, allow_nul: bool, on_bytes_read: Callable[[int], object]
) -> Generator[Row | PlainText, None, None]:
    origin, reported = file.origin, 0

    def reporting(items: Iterable[Any]) -> Iterator[Any]:
        nonlocal reported
        with explaining(origin):
            for count, item in enumerate(items):
                yield item
                if count % 64 == 0 and (position := on_disk.tell()) > reported:
                    on_bytes_read(position - reported)
                    reported = position

    with explaining(origin), ExitStack() as stack:
        on_disk = stack.enter_context(file.path.open("rb"))
        stream: IO[bytes] = on_disk
        if file.is_compressed:
            stream = stack.enter_context(_DECOMPRESSORS[file.path.suffix.lower()](on_disk))
        if file.format in ("parquet", "arrow"):
            if file.is_compressed:  # These need a file that can seek.
                unpacked = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, unpacked)
                unpacked.flush()
                stream = unpacked
            yield from reporting(_read_columnar(stream, file, columns))
        else:
            text = stack.enter_context(io.TextIOWrapper(stream, encoding="utf-8-sig"))
            pieces = iter(lambda: text.read(PASSAGE_CHARACTERS), "") if file.format == "text" else text
            checked = reporting(pieces if allow_nul else _without_nul(pieces, origin))
            if file.format == "text":
                yield PlainText(checked, origin)
            elif file.format == "jsonl":
                yield from _read_json_lines(checked, origin, columns)
            else:
                yield from _read_delimited(checked, file, columns)
        on_bytes_read(file.path.stat().st_size - reported)


@contextmanager
def explaining(origin: str) -> Iterator[None]:
    """Gives a failed read the file's name."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 30]
        raise DataError(f"{origin} is not UTF-8 ({error.reason} in {near!r}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {origin}: {error}") from error


class MappedArrow:
    """The rows of an Arrow file or stream, a few at a time, with no copy unless it is compressed."""

    def __init__(self, stream: IO[bytes], origin: str) -> None:
        import pyarrow

        self._origin = origin
        with self._explaining():
            self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            self.buffer = pyarrow.py_buffer(self._map)
            if self._map[:6] == b"ARROW1":
                reader = pyarrow.ipc.open_file(self.buffer)
                self._batches: Any = map(reader.get_batch, range(reader.num_record_batches))
            else:
                self._batches = reader = pyarrow.ipc.open_stream(self.buffer)
            self.names: list[str] = reader.schema.names

    def batches(self, names: list[str]) -> Iterator[Any]:
        with self._explaining():
            for whole in self._batches:
                for start in range(0, len(whole), _BATCH_ROWS):
                    batch = whole.select(names).slice(start, _BATCH_ROWS)
                    batch.validate(full=True)  # A damaged offset would be followed out of the file.
                    yield batch
                    self._map.madvise(mmap.MADV_DONTNEED)  # or the whole file ends up resident

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, ValueError, KeyError, OSError) as error:
            raise DataError(f"Cannot read {self._origin} as Arrow: {error}") from error


def cell_as_list(value: Any) -> Any:
    """A list that a text cell spells, as JSON or as pandas writes it. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def without_nulls(value: Any) -> Any:
    """A table gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(without_nulls, value)) if is_nested else value


def _as_written(value: Any, kind: Any) -> Any:
    """As `without_nulls`, for a value of an Arrow type. `datasets` stores objects that vary as JSON."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and kind.num_fields:
        return {
            key: _as_written(each, kind.field(key).type) for key, each in value.items() if each is not None
        }
    if isinstance(value, list) and value and hasattr(kind, "value_type") and not isinstance(value[0], int):
        return [_as_written(each, kind.value_type) for each in value]
    return value


def _without_nul(pieces: Iterable[str], origin: str) -> Iterator[str]:
    for piece in pieces:
        if "\0" in piece:
            raise DataError(
                f"{origin} holds NUL bytes, as UTF-16, binary and damaged files do. Save it as UTF-8 or, "
                "if they belong in the text, pass --data.allow_nul true."
            )
        yield piece


def _read_json_lines(lines: Iterable[str], origin: str, columns: Columns) -> Iterator[Row]:
    keys: Iterable[str] = ()
    picked: list[str] = []
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        position = f"line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise DataError(f"{origin}, {position}: broken JSON ({cause}). {_ONE_A_LINE}") from error
        if not isinstance(row, dict):
            raise DataError(
                f"{origin}, {position}: expected a JSON object, found {type(row).__name__}. {_ONE_A_LINE}"
            )
        if row:
            if row.keys() != keys:
                keys, picked = row.keys(), columns(list(row), f"{origin}, {position}")
            yield Row({name: row[name] for name in picked}, origin, position)


def _read_delimited(lines: Iterable[str], file: DataFile, columns: Columns) -> Iterator[Row]:
    """Python's reader, since Arrow's and pandas' let a stray quote swallow the rows after it."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(lines, strict=True, **_DIALECTS[file.format])
    header: list[str] = []
    picked: list[str] = []
    line, origin = 1, file.origin
    try:
        for cells in reader:
            position, line = f"line {line}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                if header and cells:
                    yield Row(dict.fromkeys(picked), file.origin, position)
            elif not header:
                header = cells
                hint = " (data.format may be csv, semicolon-csv or tsv)" * (len(header) == 1)
                picked = columns(header, f"{file.origin}, read as {file.format}{hint}, header in {position}")
                if twice := [name for name in picked if header.count(name) > 1]:
                    raise DataError(f"{file.origin} has two columns called {twice[0]!r}.")
            elif len(cells) != len(header):
                raise DataError(
                    f"{file.origin}, {position}: {len(cells)} cells under a header of {len(header)}. "
                    f"A cell that holds {reader.dialect.delimiter!r} or a line break must be quoted."
                )
            else:
                yield Row({name: cells[header.index(name)] for name in picked}, origin, position)
    except csv.Error as error:
        remedy = " If its quotes are plain text, set data.format to raw-tsv." if file.format == "tsv" else ""
        raise DataError(f"{file.origin}, line {line}: broken quoting ({error}).{remedy}") from error


def _values(column: Any) -> list:
    values, kind = column.to_pylist(), column.type
    is_plain = not (kind.num_fields or hasattr(kind, "extension_name"))
    return values if is_plain else [_as_written(value, kind) for value in values]


def _read_columnar(stream: IO[bytes], file: DataFile, columns: Columns) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        if file.format == "arrow":
            table = MappedArrow(stream, file.origin)
            batches = table.batches(picked := columns(table.names, file.origin))
        else:
            # With a buffer and no pre-buffering, a row group is read a page at a time, however large it is.
            groups = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            picked = columns(groups.schema_arrow.names, file.origin)
            batches = groups.iter_batches(batch_size=_BATCH_ROWS, columns=picked, use_threads=False)
        origin = file.origin
        rows = (row for batch in batches for row in zip(*(_values(batch[n]) for n in picked), strict=True))
        for number, row in enumerate(rows, start=1):
            yield Row(dict(zip(picked, row, strict=True)), origin, f"row {number}")
    except (pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise DataError(f"Cannot read {file.origin} as {file.format.title()}: {error}") from error
