"""Finds the data that a config names, and says when it has changed."""

import re
import sysconfig
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from .config import SourceConfig
from .documents import passages, pick_columns, refuse_ids_as_text
from .errors import DataError
from .example_rows import example_columns, is_example, read_example
from .formats import DataFile, format_of
from .index import MANIFEST
from .listing import is_saved_dataset, list_files
from .readers import PlainText, Row, read_file, without_nulls


def _columns(config: SourceConfig, present: Sequence[str], place: str) -> list[str]:
    return example_columns(config, present, place) or pick_columns(config.text_column, present, place)


@dataclass
class Files:
    name: str
    files: list[DataFile]
    config: SourceConfig

    def identity(self) -> object:
        """JSON that changes whenever the data may have, found without reading it."""
        paths = [file.path for file in self.files]
        paths += [file.path.with_suffix(".idx") for file in self.files if file.format == "megatron"]
        # ctime catches an edit that restores the size and mtime.
        stats = [
            (path.name, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path, stat in zip(paths, map(Path.stat, paths), strict=True)
        ]
        # Only what departs from the suffix or from text, so that caches of earlier releases stay valid.
        named = [file.format for file in self.files if file.format != (format_of(file.path) or "text")]
        return [self.config.text_column, stats, *named, *self.config.example_settings().items()]

    def file_count(self) -> int:
        return len(self.files)

    def size_in_bytes(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    def check(self, at_most: int | None = None) -> None:
        """Reads the start of every file, so that a wrong one does not wait for hours of tokenising."""
        for file in self.files[:at_most]:
            if not (file.is_compressed and file.format in ("parquet", "arrow")):  # unpacked as a whole
                with closing(self._read(file, lambda _: None)) as items:
                    item = next(items, None)
                    if isinstance(item, Row) and is_example(self.config, item):
                        read_example(item)
                    elif item:
                        refuse_ids_as_text(item)
                        next(passages(item), None)

    def read(self, on_bytes_read: Callable[[int], object]) -> Iterator[Row | PlainText]:
        for file in self.files:
            yield from self._read(file, on_bytes_read)

    def _read(
        self, file: DataFile, on_bytes_read: Callable[[int], object]
    ) -> Generator[Row | PlainText, None, None]:
        columns = partial(_columns, self.config)
        return read_file(file, columns, self.config.allow_nul, on_bytes_read)


class HubDataset:
    """Streamed, so that only the tokens take up disk. It has the methods of `Files`."""

    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        self.name = f"dataset {config.dataset!r}, split {config.dataset_split!r}"
        # Part of the cache's key: another name here has every dataset downloaded and tokenised again.
        self.settings = config.model_dump(
            include={"path", "dataset", "dataset_config", "dataset_revision", "dataset_split", "text_column"}
        )
        self.settings |= config.example_settings()

    @cached_property
    def _builder(self) -> Any:
        import datasets

        try:
            return datasets.load_dataset_builder(
                self.config.dataset, self.config.dataset_config, revision=self.config.dataset_revision
            )
        except Exception as error:  # the hub client raises many kinds
            raise DataError(f"Cannot open {self.name}: {error}") from error

    def _files(self) -> Any:
        splits = {str(split): files for split, files in (self._builder.config.data_files or {}).items()}
        if self.config.dataset_split not in splits:
            raise DataError(f"Cannot open {self.name}: its splits are {list(splits)}.")
        return splits[self.config.dataset_split]

    def identity(self) -> object:
        is_pinned = re.fullmatch("[0-9a-f]{40}", self.config.dataset_revision or "")
        if is_pinned and not Path(str(self.config.dataset)).exists():
            return self.settings  # a commit never changes, so a prepared corpus needs no network
        files = self._files()
        return [self.settings, list(files), repr(files.origin_metadata)]  # commits, or local files' mtimes

    def file_count(self) -> int:
        return len(self._files())

    def size_in_bytes(self) -> None:
        return None

    def check(self, at_most: int | None = None) -> None:
        """A split has one schema, so its first row shows what is wrong."""

    def read(self, on_bytes_read: Callable[[int], object]) -> Iterator[Row | PlainText]:
        columns = partial(_columns, self.config)
        try:
            rows = self._builder.as_streaming_dataset(split=self.config.dataset_split)
            if rows.column_names is not None:  # images and audio are then never decoded
                rows = rows.select_columns(columns(rows.column_names, self.name))
            for number, row in enumerate(rows, start=1):
                picked = columns(list(row), f"{self.name}, row {number}")
                fields = {name: without_nulls(row[name]) for name in picked}
                on_bytes_read(sum(len(value) for value in fields.values() if isinstance(value, str | list)))
                yield Row(fields, self.name, f"row {number}")
        except DataError:
            raise
        except Exception as error:
            raise DataError(f"Cannot read {self.name}: {error}") from error


Source = Files | HubDataset | Path
"""A path is a folder of prepared shards."""


def find_source(config: SourceConfig, held_out: bool = False) -> Source:
    if config.dataset and is_saved_dataset(Path(config.dataset).expanduser()):
        config = config.model_copy(update={"path": config.dataset, "dataset": None})
    if config.path is None:
        return HubDataset(config)
    if Path(config.path, MANIFEST).expanduser().exists():
        return Path(config.path).expanduser()
    return Files(repr(config.path), list_files(config, held_out), config)


def standard_library() -> tuple[Files, Files]:
    """Real text that every Python has: its top-level modules, with every twentieth held out."""
    folder = Path(sysconfig.get_path("stdlib"))
    modules = [DataFile(path, "text") for path in sorted(folder.glob("*.py"))]
    training = [module for index, module in enumerate(modules) if index % 20 != 10]
    config = SourceConfig(path=str(folder), text_column="")
    return (
        Files("the Python standard library", training, config),
        Files("held-out modules of the Python standard library", modules[10::20], config),
    )
