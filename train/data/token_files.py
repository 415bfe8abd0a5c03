"""The layouts of token files that other tools write. Each is refused where it would be misread."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .config import SourceConfig
from .documents import ATTENTION_MASK, pick_columns
from .errors import DataError
from .example_rows import example_columns
from .formats import DataFile
from .readers import MappedArrow

_INDEX_CHUNK = 1 << 16

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document bounds
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_HEADERS = {
    **{struct.pack("<2i", *key): "llm.c's header. Set data.format to llm.c" for key in _LLMC_DTYPES},
    b"\x93NUMPY": "NumPy's header. Rename it to end in .npy",
    _MEGATRON_MAGIC: "the header of Megatron's index. Give the .bin beside it",
    b"LITPKDS": "the header of a packed dataset of lit-gpt. Save the ids with numpy.save",
    b"PK\x03\x04": "a zip archive's header, as torch.save writes. Save the ids with numpy.save",
}


class Span(NamedTuple):
    """Ids that lie side by side in a file."""

    offset: int
    dtype: np.dtype
    tokens: int
    ends: list[int] | None = None
    """Where documents end in it, if the format says."""
    skipped_rows: int = 0


def spans(file: DataFile, bits: int, column: str) -> Iterator[Span]:
    """`bits` is the width of ids in a file that does not state it."""
    if file.is_compressed:
        raise DataError(f"{file.origin} is compressed, and tokens are read where they lie. Unpack it.")
    if file.format == "megatron":
        return _megatron(file)
    if file.format == "arrow":
        return _arrow(file, column)
    if file.format == "bin":
        return iter([_flat(file, bits)])
    return iter([_npy(file) if file.format == "npy" else _llmc(file)])


def holds_plain_ids(file: DataFile, config: SourceConfig) -> bool:
    """Whether this is an Arrow file whose documents are lists of ids that can be read where they lie."""
    if file.format != "arrow" or file.is_compressed:
        return False
    import pyarrow

    def is_integer_list(kind: Any) -> bool:
        lists = pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType
        return isinstance(kind, lists) and pyarrow.types.is_integer(kind.value_type)

    with file.path.open("rb") as stream:
        table = MappedArrow(stream, file.origin)
    if example_columns(config, table.names, file.origin):
        return False
    names = pick_columns(config.text_column, table.names, file.origin)
    if names[0] == "text" or set(names[1:]) - {ATTENTION_MASK}:
        return False
    batch = next(table.batches(names), None)
    return batch is None or (
        all(map(is_integer_list, batch.schema.types))
        and _offset_in(table, batch.column(0).flatten()) is not None
    )


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as stream:
        return stream.read(size)


def _filling(file: DataFile, offset: int, dtype: np.dtype, tokens: int, header: str) -> Span:
    if (size := file.path.stat().st_size) != (expected := offset + tokens * dtype.itemsize):
        raise DataError(f"{file.origin} has {size:,} bytes, and {header} promises {expected:,}.")
    return Span(offset, dtype, tokens)


def _flat(file: DataFile, bits: int) -> Span:
    head, dtype = _head(file.path, 1 << 16), np.dtype(f"<u{bits // 8}")
    for magic, explanation in _HEADERS.items():
        if head.startswith(magic):
            raise DataError(f"{file.origin} starts not with tokens but with {explanation}.")
    if bits > 8 and len(head) >= 1024 and min(head) >= ord("\t"):  # Every vocabulary has small ids.
        raise DataError(f"{file.origin} holds text, and no ids. Name its format with data.format.")
    tokens, rest = divmod(file.path.stat().st_size, dtype.itemsize)
    if rest:
        raise DataError(f"{file.origin} is no whole number of {bits}-bit ids. Check data.token_bits.")
    ids = np.frombuffer(head, dtype)
    if len(ids) >= 8 and tokens % 2 == 0:
        # The upper half of a wide id is 0, or a few with the largest vocabularies. No text alternates so.
        low, high = ids[0::2].max(), ids[1::2].max()
        if (low and not high) or (high < 16 and low >= 256):
            raise DataError(
                f"{file.origin} holds ids wider than {bits} bits: read so, every second token would be "
                f"{'almost ' if high else ''}0. Set data.token_bits to {2 * bits}."
            )
    return Span(0, dtype, tokens)


def _llmc(file: DataFile) -> Span:
    magic, version, tokens = struct.unpack("<3i", _head(file.path, 12).ljust(12))
    if (magic, version) not in _LLMC_DTYPES:
        raise DataError(f"{file.origin} does not start with the header of llm.c's tokens. Check data.format.")
    return _filling(file, _LLMC_HEADER_BYTES, np.dtype(_LLMC_DTYPES[magic, version]), tokens, "its header")


def _npy(file: DataFile) -> Span:
    if _head(file.path, 6) != b"\x93NUMPY":
        raise DataError(f"{file.origin} lacks NumPy's header. If it holds bare ids, set data.format to bin.")
    try:
        array = np.lib.format.open_memmap(file.path, mode="r")
    except ValueError as error:
        raise DataError(f"Cannot read {file.origin} as an array of ids: {error}") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise DataError(f"{file.origin} holds {array.dtype} of shape {array.shape}, not rows of integer ids.")
    if not array.flags.c_contiguous:
        raise DataError(f"{file.origin} is stored by column. Save numpy.ascontiguousarray of it.")
    return _filling(file, array.offset, array.dtype, array.size, "its header")


def _megatron(file: DataFile) -> Iterator[Span]:
    """After its header, the index has each sequence's length, then its offset, then the documents' bounds."""
    index = file.path.with_suffix(".idx")
    name, start = repr(str(index)), _MEGATRON_HEADER.size
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(_head(index, start).ljust(start))
    if magic != _MEGATRON_MAGIC or version != 1 or code not in _MEGATRON_DTYPES:
        raise DataError(f"{name} is not version 1 of Megatron's index of integer ids.")
    if index.stat().st_size != start + 12 * sequences + 8 * bounds:
        raise DataError(f"{name} is cut short, or of a multimodal dataset: its size is not its header's.")
    dtype = np.dtype(_MEGATRON_DTYPES[code])

    def chunks(kind: str, offset: int, count: int) -> Iterator[np.ndarray]:
        for at in range(0, count, _INDEX_CHUNK):
            size = min(_INDEX_CHUNK, count - at)
            yield np.fromfile(index, kind, size, offset=offset + at * np.dtype(kind).itemsize)

    tokens = sum(int(lengths.sum(dtype=np.int64)) for lengths in chunks("<i4", start, sequences))
    _filling(file, 0, dtype, tokens, name)
    all_bounds, waiting = chunks("<i8", start + 12 * sequences, bounds), np.empty(0, np.int64)
    first = offset = 0
    for lengths, offsets in zip(
        chunks("<i4", start, sequences), chunks("<i8", start + 4 * sequences, sequences), strict=True
    ):
        ends, last = np.cumsum(lengths, dtype=np.int64), first + len(lengths)
        while not (len(waiting) and waiting[-1] > last) and (more := next(all_bounds, None)) is not None:
            waiting = np.concatenate([waiting, more])
        in_order = lengths.min() >= 0 and (np.diff(waiting, prepend=0) >= 0).all()
        if not (in_order and np.array_equal(offsets, offset + (ends - lengths) * dtype.itemsize)):
            raise DataError(f"{name} is damaged: its sequences do not follow one another.")
        here, waiting = np.split(waiting, [np.searchsorted(waiting, last, "right")])
        document_ends = ends[here[here > first] - first - 1].tolist()
        document_ends += [int(ends[-1])] * (last == sequences)
        yield Span(offset, dtype, int(ends[-1]), document_ends, int((lengths == 0).sum()))
        first, offset = last, offset + int(ends[-1]) * dtype.itemsize


def _arrow(file: DataFile, column: str) -> Iterator[Span]:
    """A batch of rows is one span, or several if padding lies between them."""
    with file.path.open("rb") as stream:
        table = MappedArrow(stream, file.origin)
    for batch in table.batches(pick_columns(column, table.names, file.origin)):
        rows = batch.column(0)
        values, lengths = rows.flatten(), rows.value_lengths().fill_null(0).to_numpy()
        kept = np.ones(len(values), bool)
        if ATTENTION_MASK in batch.schema.names:
            masks = batch.column(ATTENTION_MASK)
            if not np.array_equal(masks.value_lengths().fill_null(0).to_numpy(), lengths):
                raise DataError(f"{file.origin}: a row's ids and its {ATTENTION_MASK!r} differ in length.")
            kept = masks.flatten().fill_null(0).to_numpy() != 0
        if values.null_count:
            raise DataError(f"{file.origin}: a list of ids holds a null.")
        dtype = values.to_numpy().dtype
        places = [(values, 0)]
        if _offset_in(table, values) is None:  # Null rows may keep room in the file, and then it is a copy.
            places = list(zip((row.values for row in rows), np.cumsum(lengths) - lengths, strict=True))
        row_ends = np.concatenate([[0], np.cumsum(kept)])[np.cumsum(lengths)]
        yield Span(0, dtype, 0, [], int((np.diff(row_ends, prepend=0) == 0).sum()))
        taken = 0
        for part, first in places:
            if not part:
                continue
            if (offset := _offset_in(table, part)) is None:
                raise DataError(f"{file.origin} is compressed in part. Write it again.")
            edges = np.flatnonzero(np.diff(kept[first : first + len(part)], prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                ends = row_ends[(row_ends > taken) & (row_ends <= taken + stop - start)] - taken
                yield Span(offset + start * dtype.itemsize, dtype, stop - start, ends.tolist())
                taken += stop - start


def _offset_in(table: MappedArrow, values: Any) -> int | None:
    """Where an array of integers lies in its file, unless it was unpacked or copied."""
    if not len(values):
        return None
    offset = values.buffers()[1].address + values.offset * values.type.byte_width - table.buffer.address
    return offset if 0 <= offset < table.buffer.size else None
