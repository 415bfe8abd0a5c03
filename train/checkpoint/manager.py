"""The checkpoints of a run: saving in the background, keeping the latest and a good one, and resuming."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..config import Config
from ..errors import UserError
from ..files import copy_durably, rename_durably
from ..run.continuation import Progress, check_resumes
from ..run.directory import DESCRIPTION, RunDirectory
from ..run.job import Job, Team
from ..run.record import RunRecord
from ..run.retry import Fallback
from ..shards import LocalShard, local_shard
from .state import TrainingState
from .storage import (
    GOOD,
    Checkpoint,
    DamagedCheckpoint,
    Header,
    checkpoint_name,
    is_good,
    list_checkpoints,
    write_checkpoint,
)

logger = logging.getLogger(__name__)


class Checkpoints:
    """Every method is collective."""

    def __init__(self, config: Config, job: Job, state: TrainingState, record: RunRecord) -> None:
        self.config, self.job, self.state, self.record = config, job, state, record
        self.run = RunDirectory(config.run.dir)
        self.folder = self.run.checkpoints
        self.saved_step = 0
        """The step from which the same command would go on."""
        self.failure = ""
        self._resumed_step = 0
        self.start_step = 0
        """The step of `run.start_from`, if this job began with it."""
        self._awaits_approval: int | None = None
        # Ranks finish writing at different times, so the background thread gets longer than a step does.
        self._writers = Team(4 * job.timeout)
        self._thread: threading.Thread | None = None
        self._host_copies: dict[str, Tensor] = {}

    def resume(self, start: Checkpoint | None) -> Progress:
        """Loads the latest checkpoint that is intact or, if the run has none, `start`. Sets `saved_step`."""
        team = self.job.team
        damaged: dict[Path, str] = {}
        progress = Progress()
        for step, path in reversed(team.first(lambda: list_checkpoints(self.folder)).items()):
            try:
                progress = self._load(partial(self._open, path, step), is_new_run=False)
            except DamagedCheckpoint as error:
                logger.warning("%s", error)
                damaged[path] = str(error)
                continue
            self.saved_step = self._awaits_approval = step
            break
        if damaged and not self.saved_step:
            raise UserError(
                "\n".join(
                    [*damaged.values(), "No checkpoint is intact. Restore one, or choose another run.dir."]
                )
            )
        if start and not self.saved_step:
            progress = self._load(lambda: start, is_new_run=True)
            self.saved_step = self.start_step = start.step
        self._resumed_step = self.saved_step
        team.first(lambda: self._tidy(list(damaged)))
        return progress

    def _open(self, path: Path, step: int) -> Checkpoint:
        checkpoint = Checkpoint(path)
        if checkpoint.step != step:
            raise UserError(
                f"{path} holds step {checkpoint.step}. Name it {checkpoint_name(checkpoint.step)}."
            )
        check_resumes(self.config, self.record, checkpoint.run, path)
        return checkpoint

    def _load(self, open_checkpoint: Callable[[], Checkpoint], is_new_run: bool) -> Progress:
        template = self.state.tensors()

        def load() -> Progress:
            checkpoint = open_checkpoint()
            names = (
                name for name in template if name in checkpoint.tensors or not self.state.is_optional(name)
            )
            checkpoint.load_into({name: local_shard(template[name]) for name in names})
            return checkpoint.progress_of(self.record, is_new_run)

        progress = self.job.team.each(load)[0]
        self.state.restore(template)
        return progress

    def _tidy(self, damaged: list[Path]) -> None:
        for path in damaged:
            path.rename(path.with_suffix(f".damaged-{self.job.id}"))
        for path in self.folder.glob("step-*.partial-*"):
            shutil.rmtree(path, ignore_errors=True)

    def save(self, step: int, progress: Progress) -> None:
        """Returns once the state is copied to host memory. A failure is logged, and training can go on."""
        began = time.perf_counter()
        self.wait()
        shards = self._copy_to_host(self.state.tensors())
        header = Header(step=step, run=self.record, progress=progress.model_copy(deep=True))
        self._awaits_approval = step
        self._in_background(partial(self._write, header, shards, time.perf_counter() - began))

    def approve(self, step: int) -> None:
        """The weights after `step` are sound. If they were saved, older checkpoints are no longer needed."""
        if step == self._awaits_approval and self.job.rank == 0:
            self._in_background(partial(self._mark_good, step))

    def set_aside(self, first_step: int) -> None:
        """Keeps a resume or an export from what this job saved of weights ruined since `first_step`."""
        self.wait()

        def rename() -> int:
            for step, path in list_checkpoints(self.folder).items():
                if step >= first_step and step > self._resumed_step and not is_good(path):
                    aside = path.rename(path.with_suffix(f".diverged-{self.job.id}"))
                    logger.warning("The checkpoint of step %d is of no use, and is now %s", step, aside)
            return max(list_checkpoints(self.folder), default=self.start_step)

        self.saved_step = self.job.team.first(rename)

    def fallback(self, first_suspect: int | None = None) -> Fallback | None:
        """The one to go back to after trouble. From step `first_suspect` on, only a good one will do."""

        def find() -> Fallback | None:
            own = self._safest()
            start = Path(self.config.run.start_from).expanduser() if self.config.run.start_from else None
            for path in filter(None, [own] if own and is_good(own) else [start, own]):
                with suppress(DamagedCheckpoint, OSError):  # That of run.start_from may be gone by now.
                    checkpoint = Checkpoint(path)
                    if first_suspect is None or checkpoint.step < first_suspect or is_good(path):
                        return Fallback(path, checkpoint.step, checkpoint.run.config["optimizer"]["lr"])
            return None

        self.wait()
        return self.job.team.first(find)

    def describe_resume(self) -> str:
        step = self.saved_step
        return f"The same command resumes from step {step}." if step else "There is no checkpoint to resume."

    def _safest(self) -> Path | None:
        """The last that is known to be good. If none is, the oldest is the likeliest."""
        paths = list(list_checkpoints(self.folder).values())
        return next(filter(is_good, reversed(paths)), paths[0] if paths else None)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _in_background(self, work: Callable[[], None]) -> None:
        def after(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            work()

        # A daemon, so that a rank whose peer has died does not wait for this thread as it exits.
        self._thread = threading.Thread(target=after, args=(self._thread,), daemon=True)
        self._thread.start()

    def _copy_to_host(self, tensors: Mapping[str, Tensor]) -> dict[str, LocalShard]:
        shards = {}
        for name, tensor in tensors.items():
            shard = local_shard(tensor)
            writes = shard.first_replica and (self.job.rank == 0 or isinstance(tensor, DTensor))
            if writes and shard.values.numel():
                values = shard.values
                if name not in self._host_copies:
                    self._host_copies[name] = torch.empty(
                        values.shape, dtype=values.dtype, pin_memory=values.is_cuda
                    )
                shards[name] = shard._replace(values=self._host_copies[name].copy_(values, non_blocking=True))
        if self.job.device.type == "cuda":
            torch.cuda.synchronize()
        return shards

    def _write(self, header: Header, shards: dict[str, LocalShard], paused: float) -> None:
        began, step = time.perf_counter(), header.step
        draft = self._draft(checkpoint_name(step))

        def finish() -> None:
            # With its own config and tokenizer, the folder is all that `run.start_from` needs.
            copy_durably(self.run.model_description, draft / DESCRIPTION)
            rename_durably(draft, self.folder / checkpoint_name(step))

        try:
            write_checkpoint(draft, shards, header, self._writers)
            self._writers.first(finish)
        except Exception as error:
            self.failure = str(error)
            logger.error(
                "The checkpoint of step %d was NOT saved. Earlier ones are untouched. %s", step, error
            )
            if self.job.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
            return
        self.saved_step = step
        written = time.perf_counter() - began
        logger.info("Saved step %d: training paused %.2f s, and writing took %.2f s", step, paused, written)
        if self.job.rank == 0:
            self._prune()

    def _draft(self, name: str) -> Path:
        # With the job's id in it, a straggler from a killed job cannot write into this job's checkpoint.
        return self.folder / f"{name}.partial-{self.job.id}"

    def _mark_good(self, step: int) -> None:
        if step != self.saved_step:
            return
        try:
            (self.folder / checkpoint_name(step) / GOOD).touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError as error:
            logger.warning("Could not mark the checkpoint of step %d as good: %s", step, error)
        self._prune()

    def _prune(self) -> None:
        keep, safest = self.config.checkpoint.keep, self._safest()
        for path in list(list_checkpoints(self.folder).values())[:-keep] if keep else []:
            if path == safest:
                continue
            try:
                # Renamed first, so that a kill cannot leave half a checkpoint under a finished name.
                shutil.rmtree(path.rename(self._draft(path.name)))
            except OSError as error:
                logger.warning("Could not remove %s: %s", path, error)
