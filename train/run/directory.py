"""The folder of a run, and the right to write in it."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import filelock
import pydantic

from ..errors import UserError
from ..files import rename_durably, write_atomically
from .record import RunRecord

DESCRIPTION = "huggingface"
_LOCK_WAIT_SECONDS = 3  # A job that was just killed may take a moment to let go.


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.health = self.path / "health.jsonl"
        self.log = self.path / "train.log"
        self.checkpoints = self.path / "checkpoints"
        self.model_description = self.path / DESCRIPTION
        self.profiles = self.path / "profiles"
        self._job_id = self.path / ".job"
        self._lock = filelock.FileLock(self.path / ".lock")

    def check_writable(self) -> None:
        """Makes nothing, so that a job that is refused later leaves nothing behind."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UserError(f"run.dir: {nearest} is not a folder. Choose another run.dir.")
        for folder in (nearest, self.checkpoints):
            if os.path.isdir(folder) and not os.access(folder, os.W_OK | os.X_OK):
                raise UserError(
                    f"run.dir: cannot write in {folder}. Choose another run.dir, "
                    "with run.start_from to go on from a checkpoint."
                )

    def claim(self) -> RunRecord | None:
        """Locks the folder, and returns the record of the run in it, if there is one.

        The lock goes with the process, so a killed job leaves none behind.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except filelock.Timeout:
            raise UserError(
                f"Another job is running in {self.path}. Stop it, or choose another run.dir."
            ) from None
        if not self.record.exists():
            for path in (self.metrics, self.health, self.model_description):
                if path.exists():
                    raise UserError(f"{path} is not from an fp8dist run. Choose another run.dir.")
            return None
        try:
            earlier = RunRecord.model_validate_json(self.record.read_bytes())
        except pydantic.ValidationError:
            raise UserError(
                f"{self.record} is not the record of an fp8dist run. Choose another run.dir."
            ) from None
        has_results = (self.metrics.exists() and self.metrics.stat().st_size) or any(
            self.checkpoints.glob("*")
        )
        if not has_results:
            return None  # It failed before its first step, and the user may be trying a smaller model.
        return earlier

    def release(self) -> None:
        self._lock.release()

    def announce(self, job_id: str) -> None:
        write_atomically(self._job_id, job_id.encode())

    def check_shared(self, job_id: str, patience_seconds: float) -> None:
        """Waits to see what rank 0 announced. Network file systems can take a minute to show it."""
        deadline = time.monotonic() + patience_seconds
        while not (self._job_id.exists() and self._job_id.read_text() == job_id):
            if time.monotonic() > deadline:
                raise UserError(
                    f"Not all ranks see the same {self.path}. Put run.dir on a shared file system."
                )
            time.sleep(0.2)

    def describe(self, record: RunRecord, write_model_description: Callable[[Path], None]) -> None:
        write_atomically(self.record, record.model_dump_json(indent=2).encode())
        draft, old = (self.model_description.with_suffix(suffix) for suffix in (".partial", ".old"))
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        write_model_description(draft)
        if self.model_description.exists():
            self.model_description.rename(old)
        rename_durably(draft, self.model_description)
        shutil.rmtree(old, ignore_errors=True)
