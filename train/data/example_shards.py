"""Shards of examples: beside the tokens, a byte for each that says whether it counts in the loss."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from .errors import DataError
from .example_tokens import Example
from .index import EXAMPLES_FORMAT_VERSION, ExampleFacts, Run
from .shards import TokenShards, damaged, read_manifest, write_shards
from .tokenizer import Tokenizer, digest

COUNTED = "counted.table"
EXAMPLES = "examples.table"
EXAMPLE = np.dtype([("length", "<u4"), ("prompt", "<u4"), ("checksum", "<u4")])
"""`prompt` tokens come before the first that counts. The checksum is a CRC-32 of its part of COUNTED."""
_CHUNK = 1 << 16


def write_examples(
    folder: Path,
    batches: Iterable[list[Example | None]],
    source: str,
    files: int | None,
    tokenizer: Tokenizer,
) -> None:
    marks, table, counted_tokens = hashlib.sha256(), hashlib.sha256(), 0

    def runs() -> Iterator[Run]:
        nonlocal counted_tokens
        for batch in batches:
            examples = [example for example in batch if example]
            yield Run("", np.empty(0, np.uint32), [], len(batch) - len(examples))
            for origin, group in groupby(examples, key=lambda example: example.origin):
                _, ids, counted = zip(*group, strict=True)
                rows = np.array([(len(each), each.argmax(), zlib.crc32(each)) for each in counted], EXAMPLE)
                for name, values, running in (
                    (COUNTED, np.concatenate(counted), marks),
                    (EXAMPLES, rows, table),
                ):
                    running.update(data := values.tobytes())
                    with (folder / name).open("ab") as file:
                        file.write(data)
                counted_tokens += sum(map(np.count_nonzero, counted))
                yield Run(origin, np.concatenate(ids), np.cumsum(rows["length"]).tolist())
        if not counted_tokens:
            raise DataError(
                f"No row of {source} has a completion, or a message of the assistant, to train on."
            )

    write_shards(folder, runs(), source, files, tokenizer.vocabulary())
    manifest = read_manifest(folder)
    manifest.format_version = EXAMPLES_FORMAT_VERSION
    manifest.sha256 = digest([manifest.sha256, marks.hexdigest(), table.hexdigest()])
    manifest.examples = ExampleFacts(
        counted_tokens=counted_tokens,
        table_sha256=table.hexdigest(),
        template=digest(tokenizer.chat_template),
    )
    manifest.write(folder)


class ExampleShards:
    """The examples of a prepared folder, as sequences of `seq_len` can take them."""

    def __init__(self, shards: TokenShards, seq_len: int) -> None:
        assert shards.manifest.examples is not None
        self._shards, self._seq_len = shards, seq_len
        self.counts = np.zeros(seq_len + 1, np.int64)
        """Of examples, by the places that each takes. One with no counted token within reach takes none."""
        self.too_long = self.longest = 0
        table = hashlib.sha256()
        try:
            self._counted = np.memmap(shards.folder / COUNTED, bool, mode="r").view(np.ndarray)
            self._table = np.memmap(shards.folder / EXAMPLES, EXAMPLE, mode="r").view(np.ndarray)
        except (OSError, ValueError) as error:
            raise damaged(shards.folder, str(error)) from error
        for rows in self._chunks():
            table.update(rows.tobytes())
            self.counts += np.bincount(self._places(rows), minlength=seq_len + 1)
            self.too_long += int((rows["length"] > seq_len + 1).sum())
            self.longest = max(self.longest, int(rows["length"].max()))
        if table.hexdigest() != shards.manifest.examples.table_sha256:
            raise damaged(shards.folder, f"{EXAMPLES} does not match its SHA-256")
        self._firsts = np.cumsum(self.counts) - self.counts

    def read(self, places: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and marks of one of the examples that take so many places, up to `seq_len + 1` of each."""
        index = self._by_places[self._firsts[places] + number]
        length, _, checksum = self._table[index].item()
        start = int(self._shards.documents["end"][index]) - length
        counted = self._counted[start : start + length]
        if len(counted) != length or zlib.crc32(counted.data) != checksum:
            raise damaged(self._shards.folder, f"{COUNTED} has changed at example {index + 1:,}")
        ids = np.empty(min(length, self._seq_len + 1), np.int64)
        self._shards.read_into(ids, start)
        return ids, counted[: len(ids)]

    @cached_property
    def _by_places(self) -> np.ndarray:
        return np.argsort(np.concatenate([self._places(rows) for rows in self._chunks()]), kind="stable")

    def _places(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(rows["length"], self._seq_len) * (rows["prompt"] <= self._seq_len)

    def _chunks(self) -> Iterator[np.ndarray]:
        """Read and not mapped, so that they do not stay in memory."""
        for start in range(0, len(self._table), _CHUNK):
            yield np.fromfile(
                self._shards.folder / EXAMPLES, EXAMPLE, _CHUNK, offset=start * EXAMPLE.itemsize
            )
