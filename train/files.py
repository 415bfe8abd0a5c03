"""Writes that survive a kill or a power cut."""

import os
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


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.partial")
    draft.write_bytes(content)
    rename_durably(draft, path)
