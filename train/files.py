"""Writes that survive a kill or a power cut."""

import os
import shutil
from pathlib import Path


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename_durably(source: Path, target: Path) -> None:
    sync(source)
    source.replace(target)
    sync(target.parent)


def copy_durably(source: Path, target: Path) -> None:
    """A folder, with all that is in it."""
    target.mkdir()
    for path in source.iterdir():
        (copy_durably if path.is_dir() else shutil.copyfile)(path, target / path.name)
        sync(target / path.name)
    sync(target)


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.partial")
    draft.write_bytes(content)
    rename_durably(draft, path)
