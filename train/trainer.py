"""The training loop."""

import logging
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

import fp8dist

from .batch import Batch
from .checkpoint.manager import Checkpoints
from .config import Config
from .data import Batches
from .errors import RunFailed
from .model import LanguageModel
from .optimizer import Optimizer, lr_fraction
from .report.diagnose import first_fault
from .report.outcome import Outcome
from .report.profiling import profiled
from .report.reporter import Reporter
from .run.directory import RunDirectory
from .run.job import Job
from .step import next_token_loss, train_step

logger = logging.getLogger(__name__)


@dataclass
class Trainer:
    """Every rank takes every decision from the same numbers, so none waits for another in vain."""

    config: Config
    job: Job
    run: RunDirectory
    model: LanguageModel
    optimizer: Optimizer
    batches: Batches
    validation_batches: Batches | None
    checkpoints: Checkpoints
    reporter: Reporter | None
    stop_signal: Event
    lag: int
    """Steps that the host may queue before it reads an outcome. With 1, a GPU never waits for the host."""

    _unread: deque[Outcome] = field(default_factory=deque)
    _stopping: bool = False
    _skipped_in_a_row: int = 0

    def train(self, resumed_step: int) -> None:
        last_step = self.config.training.steps
        for step, batch in enumerate(self.batches.prefetch(resumed_step), resumed_step + 1):
            with profiled(self.config.profile, step, self.job.rank, self.job.device, self.run.profiles):
                self._unread.append(self._step(step, batch.to(self.job.device)))
            saves = step == last_step or _due(step, self.config.checkpoint.interval)
            self._read_outcomes(leave=0 if saves or self._validates(step) else self.lag)
            if self._stopping or step == last_step:
                break
            # Weights that give non-finite values must not push the good checkpoints out.
            if saves and not self._skipped_in_a_row:
                self._save(step)
        self._read_outcomes(leave=0)
        self._save(step)
        self.checkpoints.wait()
        if self.checkpoints.saved_step != step:
            raise RunFailed(
                f"Step {step} could not be saved: {self.checkpoints.failure}\n"
                f"The same command resumes from step {self.checkpoints.saved_step}."
            )
        if step < last_step:
            logger.info("Stopped by a signal at step %d. The same command resumes.", step)
        else:
            logger.info("Finished. The results are in %s", self.run.path)

    def _step(self, step: int, batch: Batch) -> Outcome:
        lr = self._learning_rate(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        with self._health_sample(step) as recorder:
            loss = train_step(self.model, self.optimizer, batch, self.job.layout.micro_batch)
        health = recorder.summary() if recorder else {}
        return Outcome(step, lr, loss, self.optimizer.grad_norm, self.stop_signal.is_set(), health)

    def _health_sample(self, step: int) -> AbstractContextManager:
        return fp8dist.record_health(self.model) if self.config.samples_health(step) else nullcontext()

    def _read_outcomes(self, leave: int) -> None:
        while len(self._unread) > leave:
            outcome = self._unread.popleft()
            step = outcome.step
            extra: dict[str, Any] = {}
            self._stopping |= outcome.stop_requested
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if outcome.skipped else 0
            if outcome.skipped:
                batch = self.batches.at(step - 1).to(self.job.device)  # Batches count from 0.
                extra["skipped"] = first_fault(
                    self.model, batch, self.job.layout.micro_batch, self._health_sample(step)
                )
                logger.warning("Step %d was skipped for a non-finite value: %s", step, extra["skipped"])
            if self._validates(step):
                extra["validation_loss"] = self._validate()
            routine = _due(step, self.config.metrics.interval) or step in (1, self.config.training.steps)
            if self.reporter and (routine or extra or outcome.health):
                self.reporter.report(outcome, **extra)
            if self._skipped_in_a_row >= self.config.training.max_skipped_steps:
                self.checkpoints.wait()
                raise RunFailed(
                    f"{self._skipped_in_a_row} steps in a row, up to step {step}, had a non-finite loss or "
                    f"gradient: {extra['skipped']}.\nThe last step saved is {self.checkpoints.saved_step}. "
                    "Try a lower optimizer.lr, or keep that layer out of FP8 with float8.skip."
                )

    def _validates(self, step: int) -> bool:
        interval = self.config.validation.interval
        if self.validation_batches is None or not interval:
            return False
        return _due(step, interval) or step == self.config.training.steps

    @torch.no_grad()
    def _validate(self) -> float:
        assert self.validation_batches is not None
        began = time.perf_counter()
        self.model.eval()
        losses = [
            next_token_loss(self.model, batch)
            for index in range(self.config.validation.batches)
            for batch in self.validation_batches.at(index)
            .to(self.job.device)
            .split(self.job.layout.micro_batch)
        ]
        self.model.train()
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # No backward follows to do it.
        total = torch.stack(losses).mean()
        dist.all_reduce(total)
        loss = total.item() / self.job.layout.ranks
        if self.reporter:
            self.reporter.exclude(time.perf_counter() - began)
        return loss

    def _save(self, step: int) -> None:
        if self.reporter:
            self.reporter.sync()
        self.checkpoints.save(step)

    def _learning_rate(self, step: int) -> float:
        settings = self.config.optimizer
        return settings.lr * lr_fraction(
            step,
            steps=self.config.training.steps,
            warmup_steps=settings.warmup_steps,
            decay=settings.decay,
            decay_fraction=settings.decay_fraction,
            final_fraction=settings.final_lr_fraction,
        )


def _due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
