"""Folders that are built once, in a cache that many processes may share."""

import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from tqdm import tqdm

from ..files import sync
from .config import DataConfig
from .tokenizer import digest


def cache_of(config: DataConfig) -> Path:
    return Path(config.cache_dir or user_cache_path("fp8dist") / "tokens").expanduser()


def cached(cache: Path, key: object, fill: Callable[[Path], None]) -> Path:
    """The folder of `key`. It appears whole or not at all: one process fills it, and the others wait."""
    folder = cache / digest(key)[:24]
    if not folder.exists():
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are as private as their text
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _build(folder, fill)
    return folder


def progress_bar(activity: str, total_bytes: int | None) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(desc=activity, total=total_bytes, unit="B", unit_scale=True, delay=1, mininterval=interval)


def _build(folder: Path, fill: Callable[[Path], None]) -> None:
    # Named by host, because some cluster file systems lock within a node only.
    partial = folder.with_name(f"{folder.name}.partial-{socket.gethostname()}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        fill(partial)
        for path in (*partial.iterdir(), partial):
            sync(path)
        partial.rename(folder)
        sync(folder.parent)
    except OSError:
        if not folder.exists():  # else another node finished first
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for abandoned in folder.parent.glob(f"{folder.name}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
