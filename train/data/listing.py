"""Turns a file, folder or glob into a list of files, each real one once."""

import glob
import json
import os
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from .config import SourceConfig
from .errors import DataError
from .formats import ARCHIVES, FORMATS, TOKEN_FORMATS, DataFile, format_of, format_suffix

_SAVED_SPLITS = "dataset_dict.json"
# Files that lie beside data and are none, by their name up to the first dot.
_COMPANIONS = {"readme", "license", "licence", "notice", "_success", "_metadata", "_common_metadata"}


def list_files(config: SourceConfig, held_out: bool = False) -> list[DataFile]:
    name, location = repr(config.path), Path(str(config.path)).expanduser()
    if location.exists() and not (location.is_file() or location.is_dir()):
        raise DataError(f"{name} is a pipe or a device. Write the text to a file first.")
    if config.dataset_split != "train" and not (location / _SAVED_SPLITS).exists():
        raise DataError(f"{name} has no splits: it is not a DatasetDict from save_to_disk.")
    if not os.path.lexists(location) and Path(f"{location}.idx").exists():
        location = Path(f"{location}.bin")  # Megatron names a pair by what its two names share.
    # Exclusion is also how a held-out glob is kept out of the training folder.
    matches = set(_expand(Path(), location.parts, [] if held_out else config.exclude, config.repeat_links))
    if not matches:
        raise DataError(f"{name}: no such file or folder, and no file matches it as a glob.")
    folders = {path for path in matches if path.is_dir()}
    split = None if held_out and config.dataset_split == "train" else config.dataset_split
    paths = (matches - folders) | set(_files_under(folders, config, split))
    paths = {_without_index(path) for path in paths}
    if not paths:
        raise DataError(f"{name} holds no data files.")

    files, unknown = [], []
    for path in sorted(paths) if config.repeat_links else _each_once(paths):
        if kind := format_of(path, config.format):
            files.append(DataFile(path, kind))
        else:
            unknown.append(path)
    if unknown:
        raise _unknown_kind(unknown, bool(files), config, held_out)
    tokens = [file.path for file in files if file.format in TOKEN_FORMATS]
    if 0 < len(tokens) < len(files):
        raise DataError(
            f"{name} holds both text and tokens, such as {str(tokens[0])!r}. Give a glob of one kind, "
            f"or leave the tokens out with {_exclusion(tokens, config)}."
        )
    return files


def file_identity(path: Path) -> object:
    """The same for every name of one file. Some file systems make up inode numbers, or give none."""
    try:
        stat = path.stat()
    except OSError as error:
        raise DataError(f"Cannot read {str(path)!r}: {error.strerror}") from error
    return (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns) if stat.st_ino else path.resolve()


def is_saved_dataset(folder: Path) -> bool:
    """Whether `datasets` wrote it with save_to_disk."""
    return (folder / _SAVED_SPLITS).exists() or all(
        (folder / name).exists() for name in ("state.json", "dataset_info.json")
    )


def _expand(base: Path, parts: Sequence[str], exclude: list[str], repeats: bool) -> Iterator[Path]:
    """As `glob`, but a part that exists is no pattern, and `**` does not follow links in circles."""
    if not parts:
        yield base
        return
    part, *rest = parts
    if os.path.lexists(base / part):  # A broken link too, so that it is reported and not passed over.
        children = [base / part]
    elif part == "**" and base.is_dir():
        children, rest = list(_walk([base], exclude, repeats, lambda _: True)), rest or ["*"]
    else:
        children = _entries(base, exclude, part)
    for child in children:
        yield from _expand(child, rest, exclude, repeats)


def _entries(folder: Path, exclude: list[str], pattern: str = "*") -> list[Path]:
    """Hidden files are left out."""
    if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):  # glob would pass over it
        raise DataError(f"Cannot read {str(folder)!r}: Permission denied")
    names = sorted(glob.glob(pattern, root_dir=folder))
    return [folder / name for name in names if not any(fnmatchcase(name, each) for each in exclude)]


def _walk(
    roots: Iterable[Path], exclude: list[str], repeats: bool, enters: Callable[[Path], bool]
) -> Iterator[Path]:
    """Each real folder once, under its own name where it has one: links wait until the end.

    With `repeats`, under each of its names, except those that lead in a circle.
    """
    seen, waiting = set(), deque(sorted(roots, key=lambda root: (_links(root), root)))
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real not in seen or (repeats and real not in map(Path.resolve, folder.parents)):
            seen.add(real)
            yield folder
            for child in filter(Path.is_dir, _entries(folder, exclude) if enters(folder) else ()):
                (waiting.append if child.is_symlink() else waiting.appendleft)(child)


def _files_under(roots: Iterable[Path], config: SourceConfig, split: str | None) -> Iterator[Path]:
    exclude = config.exclude
    for folder in _walk(roots, exclude, config.repeat_links, lambda folder: not is_saved_dataset(folder)):
        if is_saved_dataset(folder):
            yield from _saved_files(folder, split)
            continue
        for path in _entries(folder, exclude):
            is_companion = path.name.lower().partition(".")[0] in _COMPANIONS and not format_of(path)
            if not (path.is_dir() or is_companion):
                yield path


def _saved_files(folder: Path, split: str | None) -> list[Path]:
    """Only those that the dataset lists: `map` and `filter` leave other Arrow files beside them."""
    try:
        if (folder / _SAVED_SPLITS).exists():
            splits = json.loads((folder / _SAVED_SPLITS).read_bytes())["splits"]
            if split is None or split not in splits:
                raise DataError(
                    f"{str(folder)!r} has the splits {splits}. Name one with data.dataset_split or "
                    "data.validation_split, or give that split's folder."
                )
            folder /= split
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / file["filename"] for file in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"Cannot read {str(folder)!r} as a folder from save_to_disk: {error!r}") from error


def _without_index(path: Path) -> Path:
    is_index = path.suffix == ".idx" and path.with_suffix(".bin").exists()
    return path.with_suffix(".bin") if is_index else path


def _each_once(paths: Iterable[Path]) -> list[Path]:
    """In order of name. A file keeps its most direct name, so that a new link leaves the order as it is."""
    chosen: dict[object, Path] = {}
    for path in paths:
        if (other := chosen.setdefault(key := file_identity(path), path)) != path:
            chosen[key] = min(path, other, key=lambda each: (not format_of(each), _links(each), each))
    return sorted(chosen.values())


def _links(path: Path) -> int:
    return sum(part.is_symlink() for part in (path, *path.parents))


def _unknown_kind(paths: list[Path], has_others: bool, config: SourceConfig, held_out: bool) -> DataError:
    setting = "data.validation_format" if held_out else "data.format"
    if archives := [path for path in paths if format_suffix(path) in ARCHIVES]:
        message = f"{str(archives[0])!r} is an archive, and those are not read. Unpack it."
    else:
        message = (
            f"{str(paths[0])!r} is of unknown kind. Name its format with {setting}: {', '.join(FORMATS)}."
        )
    if has_others:
        message += f" Or leave such files out with {_exclusion(paths, config)}."
    return DataError(message)


def _exclusion(paths: list[Path], config: SourceConfig) -> str:
    """The flag that leaves these files out, and no data file of another kind."""

    def pattern(path: Path) -> str:
        suffix = "".join(path.suffixes[-1 if format_suffix(path) == path.suffix.lower() else -2 :])
        return f"*{glob.escape(suffix)}" if format_suffix(path) else glob.escape(path.name)

    patterns = sorted(set(map(pattern, paths)))[:20]
    patterns += ["*.idx"] if "*.bin" in patterns else []
    return f"--data.exclude {shlex.quote(json.dumps(config.exclude + patterns, ensure_ascii=False))}"
