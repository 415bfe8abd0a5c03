"""A log of one JSON object for each step, which a resumed run winds back."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

from ..files import write_atomically

logger = logging.getLogger(__name__)


def _parse(line: bytes) -> dict[str, Any] | None:
    """None for the torn line that a kill or a full disk can leave."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [row for line in path.read_bytes().splitlines() if (row := _parse(line))]


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class StepLog:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Rows after `resumed_step` are about to be computed again, so they move to another file."""
        self.path = path
        kept: list[bytes] = []
        superseded: list[bytes] = []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            if row := _parse(line):
                (kept if row["step"] <= resumed_step else superseded).append(line + b"\n")
        if superseded:
            with path.with_suffix(".superseded").open("ab") as file:
                file.writelines(superseded)
        write_atomically(path, b"".join(kept))
        self._file = path.open("ab", buffering=0)
        self._unwritten = bytearray()
        self._failing = False

    def append(self, row: dict[str, Any]) -> None:
        self._unwritten += json.dumps(_strict(row)).encode() + b"\n"
        self.flush()

    def flush(self, to_disk: bool = False) -> None:
        """What a full disk refuses waits in memory for the next call."""
        try:
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]
            if to_disk:
                os.fsync(self._file.fileno())
        except OSError as error:
            if not self._failing:
                logger.error("Cannot write %s, and will keep trying: %s", self.path, error)
            self._failing = True
        else:
            self._failing = False

    def close(self) -> None:
        self.flush(to_disk=True)
        self._file.close()
