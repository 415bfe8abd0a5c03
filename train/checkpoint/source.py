"""Finds what a config goes on from, before any work: its own checkpoints, or else `run.start_from`."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pydantic

from ..config import Config
from ..errors import UserError
from ..run.continuation import Progress
from ..run.directory import DESCRIPTION, RunDirectory
from ..run.record import RunRecord
from .storage import MANIFEST, Checkpoint, DamagedCheckpoint, checkpoint_name, list_checkpoints


class Source(NamedTuple):
    folder: Path
    record: RunRecord
    description: Path | None
    """The folder with the model's config.json and tokenizer."""
    start: Checkpoint | None = None
    """That of `run.start_from`, until the run has one of its own."""

    @property
    def started_from(self) -> str:
        return _identity(self.start) if self.start else self.record.started_from

    def progress_of(self, record: RunRecord) -> Progress:
        """That with which the run of `record` would go on. No tensor is read."""
        if self.start:
            return self.start.progress_of(record, is_new_run=True)
        for folder in reversed(list_checkpoints(RunDirectory(self.folder).checkpoints).values()):
            with suppress(DamagedCheckpoint):
                return Checkpoint(folder).progress_of(record, is_new_run=False)
        return Progress()


def find_source(config: Config) -> Source | None:
    run = RunDirectory(config.run.dir)
    if own := list(list_checkpoints(run.checkpoints).values()):
        record = _own_record(run, own)
        description = _first_description(run.path, *reversed(own))
        return Source(run.path, record, description) if record else None
    if not config.run.start_from:
        return None
    start = _open(Path(config.run.start_from).expanduser())
    return Source(start.folder, start.run, description_of(start.folder), start)


def description_of(checkpoint: Path, *preferred: Path) -> Path | None:
    """A checkpoint of 0.1.0 leaves it to the folder of its run."""
    return _first_description(*preferred, checkpoint, checkpoint.resolve().parent.parent)


def check_start(config: Config, source: Source) -> None:
    """Refuses a `run.start_from` that would have no effect."""
    if source.start and source.start.step >= config.training.steps:
        raise UserError(
            f"run.start_from holds step {source.start.step}, and training.steps is {config.training.steps}. "
            "Raise training.steps: it counts the earlier steps too."
        )
    if config.run.start_from and not source.start and not _began_at(config.run.start_from, source.record):
        raise UserError(
            f"{source.folder} holds a run that did not start from {config.run.start_from}. "
            "Choose a new run.dir, or leave run.start_from out to resume that run."
        )


def _identity(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.run.id}/{checkpoint_name(checkpoint.step)}"


def _began_at(start_from: str, record: RunRecord) -> bool:
    folder = Path(start_from).expanduser()
    try:
        return _identity(Checkpoint(folder)) == record.started_from
    except (DamagedCheckpoint, OSError):  # Its own run may have pruned it since.
        same_step = record.started_from.endswith(f"/{folder.name}")
        return same_step or start_from == record.config["run"].get("start_from")


def _own_record(run: RunDirectory, checkpoints: list[Path]) -> RunRecord | None:
    """None if all is damaged, which the attempt to resume will report."""
    with suppress(FileNotFoundError, pydantic.ValidationError):
        return RunRecord.model_validate_json(run.record.read_bytes())
    for folder in reversed(checkpoints):
        with suppress(DamagedCheckpoint):
            return Checkpoint(folder).run
    return None


def _first_description(*folders: Path) -> Path | None:
    descriptions = (folder / DESCRIPTION for folder in folders)
    return next((folder for folder in descriptions if (folder / "config.json").is_file()), None)


def _open(folder: Path) -> Checkpoint:
    if (folder / MANIFEST).is_file():
        return Checkpoint(folder)
    places = (RunDirectory(folder).checkpoints, folder, folder.parent)
    nearby = [str(path) for place in places for path in list_checkpoints(place).values() if path != folder]
    choices = "".join(f"\n  {path}" for path in nearby[-5:])
    raise UserError(
        f"run.start_from: {folder} is not the folder of a checkpoint. "
        + (
            f"These are:{choices}"
            if nearby
            else f"Give one such as RUN_DIR/checkpoints/{checkpoint_name(500)}."
        )
    )
