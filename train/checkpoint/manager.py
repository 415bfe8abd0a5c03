"""The checkpoints of a run: saving in the background, keeping the latest, and resuming from a good one."""

import logging
import shutil
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..errors import UserError
from ..files import rename_durably
from ..run.job import Job, Team
from ..run.record import RunRecord
from ..shards import LocalShard, local_shard
from .state import TrainingState
from .storage import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_name,
    list_checkpoints,
    write_checkpoint,
)

logger = logging.getLogger(__name__)


class Checkpoints:
    """Every method is collective."""

    def __init__(self, folder: Path, keep: int, job: Job, state: TrainingState, run: RunRecord) -> None:
        self.folder, self.keep, self.job, self.state, self.run = folder, keep, job, state, run
        self.saved_step = 0
        self.failure = ""
        # Ranks finish writing at different times, so the background thread gets longer than a step does.
        self._writers = Team(4 * job.timeout)
        self._thread: threading.Thread | None = None
        self._host_copies: dict[str, Tensor] = {}

    def resume(self) -> int:
        """Loads the latest checkpoint that is intact, and returns its step: 0 if there are none at all."""
        team = self.job.team
        damaged: dict[Path, str] = {}
        for step, path in reversed(team.first(lambda: list_checkpoints(self.folder)).items()):
            template = self.state.tensors()
            try:
                team.each(partial(self._load, path, step, template))
            except DamagedCheckpoint as error:
                logger.warning("%s", error)
                damaged[path] = str(error)
                continue
            self.state.restore(template)
            self.saved_step = step
            break
        if damaged and not self.saved_step:
            raise UserError(
                "\n".join(
                    [*damaged.values(), "No checkpoint is intact. Restore one, or choose another run.dir."]
                )
            )
        team.first(lambda: self._tidy(list(damaged)))
        return self.saved_step

    def _load(self, path: Path, step: int, template: dict[str, Tensor]) -> None:
        checkpoint = Checkpoint(path)
        if checkpoint.step != step:
            raise UserError(
                f"{path} holds step {checkpoint.step}. Name it {checkpoint_name(checkpoint.step)}."
            )
        self.run.check_continues(checkpoint.run, path)
        wanted = [name for name in template if name in checkpoint.tensors or not self.state.is_optional(name)]
        checkpoint.load_into({name: local_shard(template[name]) for name in wanted})

    def _tidy(self, damaged: list[Path]) -> None:
        for path in damaged:
            path.rename(path.with_suffix(f".damaged-{self.job.id}"))
        for path in self.folder.glob("step-*.partial-*"):
            shutil.rmtree(path, ignore_errors=True)

    def save(self, step: int) -> None:
        """Returns once the state is copied to host memory. A failure is logged, and training can go on."""
        began = time.perf_counter()
        self.wait()
        shards = self._copy_to_host(self.state.tensors())
        paused = time.perf_counter() - began
        # A daemon, so that a rank whose peer has died does not wait for this thread as it exits.
        self._thread = threading.Thread(target=self._write, args=(step, shards, paused), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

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

    def _write(self, step: int, shards: dict[str, LocalShard], paused: float) -> None:
        began = time.perf_counter()
        draft = self._draft(checkpoint_name(step))
        try:
            write_checkpoint(draft, shards, step, self.run, self._writers)
            self._writers.first(lambda: rename_durably(draft, self.folder / checkpoint_name(step)))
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
        if self.job.rank == 0 and self.keep:
            self._prune()

    def _draft(self, name: str) -> Path:
        # With the job's id in it, a straggler from a killed job cannot write into this job's checkpoint.
        return self.folder / f"{name}.partial-{self.job.id}"

    def _prune(self) -> None:
        for path in list(list_checkpoints(self.folder).values())[: -self.keep]:
            try:
                # Renamed first, so that a kill cannot leave half a checkpoint under a finished name.
                shutil.rmtree(path.rename(self._draft(path.name)))
            except OSError as error:
                logger.warning("Could not remove %s: %s", path, error)
