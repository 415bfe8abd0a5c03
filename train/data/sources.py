"""Finds the text that a config names, and says when it has changed."""

import glob
import logging
import re
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from .config import SourceConfig
from .errors import DataError
from .readers import DATA_SUFFIXES, Passage, format_suffix, missing_column, read_file, read_row

logger = logging.getLogger(__name__)


class TextSource(Protocol):
    name: str

    def identity(self) -> object:
        """JSON that changes whenever the text may have, found without reading the text."""

    def size_in_bytes(self) -> int | None: ...

    def read(self, on_bytes_read: Callable[[int], object]) -> Iterator[Passage]: ...


@dataclass
class Files:
    name: str
    paths: list[Path]
    column: str
    left_out: tuple[Path, ...] = ()

    def identity(self) -> object:
        # ctime catches an edit that restores the size and mtime.
        stats = [(path, path.stat()) for path in self.paths]
        files = [
            (path.name, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path, stat in stats
        ]
        return [self.column, files]

    def size_in_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def read(self, on_bytes_read: Callable[[int], object]) -> Iterator[Passage]:
        if self.left_out:
            logger.warning(
                "Leaving out %d files in %s whose suffix is not a data format's, such as %r. "
                "A glob takes every file that it matches.",
                len(self.left_out),
                self.name,
                str(self.left_out[0]),
            )
        for path in self.paths:
            yield from read_file(path, self.column, on_bytes_read)


class HubDataset:
    """Streamed, so that only the tokens take up disk."""

    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        self.name = f"dataset {config.dataset!r}, split {config.dataset_split!r}"

    @cached_property
    def _builder(self) -> Any:
        import datasets

        try:
            return datasets.load_dataset_builder(
                self.config.dataset, self.config.dataset_config, revision=self.config.dataset_revision
            )
        except Exception as error:  # the hub client raises many kinds
            raise DataError(f"Cannot open {self.name}: {error}") from error

    def identity(self) -> object:
        settings = self.config.model_dump(exclude={"weight"})
        is_pinned = re.fullmatch("[0-9a-f]{40}", self.config.dataset_revision or "")
        if is_pinned and not Path(str(self.config.dataset)).exists():
            return settings  # a commit never changes, so a prepared corpus needs no network
        splits = {str(split): files for split, files in (self._builder.config.data_files or {}).items()}
        if self.config.dataset_split not in splits:
            raise DataError(f"Cannot open {self.name}: its splits are {list(splits)}.")
        files = splits[self.config.dataset_split]
        return [settings, list(files), repr(files.origin_metadata)]  # commits, or local files' mtimes

    def size_in_bytes(self) -> None:
        return None

    def read(self, on_bytes_read: Callable[[int], object]) -> Iterator[Passage]:
        column = self.config.text_column
        try:
            rows = self._builder.as_streaming_dataset(split=self.config.dataset_split)
            if rows.column_names is not None:
                if column not in rows.column_names:
                    raise missing_column(self.name, column, rows.column_names)
                rows = rows.select_columns(column)  # images and audio are then never decoded
            for number, row in enumerate(rows, start=1):
                for passage in read_row(row, column, self.name, f"row {number}"):
                    on_bytes_read(len(passage.text))
                    yield passage
        except DataError:
            raise
        except Exception as error:
            raise DataError(f"Cannot read {self.name}: {error}") from error


def find_source(config: SourceConfig) -> TextSource:
    if config.path is None:
        return HubDataset(config)
    name, location = repr(config.path), Path(config.path).expanduser()
    if location.is_file():
        return Files(name, [location], config.text_column)
    if location.exists() and not location.is_dir():
        raise DataError(f"{name} is a pipe or a device. Write the text to a file first.")
    matches = [str(location)] if location.exists() else glob.glob(str(location), recursive=True)
    if not matches:
        raise DataError(f"{name}: no such file or folder, and no file matches it as a glob.")
    # A broken link is kept, so that it is reported and not passed over.
    named = {Path(match) for match in matches if not Path(match).is_dir()}
    inside_folders = {
        Path(folder, entry)
        for folder in matches
        if Path(folder).is_dir()
        for entry in glob.glob("**", root_dir=folder, recursive=True)
        if not Path(folder, entry).is_dir()
    }
    paths = named | {path for path in inside_folders if format_suffix(path) in DATA_SUFFIXES}
    if not paths:
        raise DataError(
            f"{name} holds no {', '.join(sorted(DATA_SUFFIXES))} file. "
            "To read other files as text, give a glob such as 'folder/**/*.md'."
        )
    return Files(name, sorted(paths), config.text_column, tuple(sorted(inside_folders - paths)))


def standard_library() -> tuple[Files, Files]:
    """Real text that every Python has: its top-level modules, with every twentieth held out."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    training = [path for index, path in enumerate(modules) if index % 20 != 10]
    return (
        Files("the Python standard library", training, ""),
        Files("held-out modules of the Python standard library", modules[10::20], ""),
    )
