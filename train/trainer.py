"""The training loop."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

import fp8dist

from .batch import Batch
from .checkpoint.manager import Checkpoints
from .config import Config
from .data import Batches
from .errors import RunFailed
from .judge import Judge
from .model import LanguageModel
from .optimizer import Optimizer, lr_fraction
from .report.diagnose import first_fault
from .report.outcome import Outcome
from .report.profiling import profiled
from .report.reporter import Reporter
from .run.continuation import Progress
from .run.directory import RunDirectory
from .run.job import Job
from .step import mean_loss, train_step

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
    progress: Progress
    reporter: Reporter | None
    stop_signal: Event
    lag: int
    """Steps that the host may queue before it reads an outcome. With 1, a GPU never waits for the host."""

    _unread: deque[Outcome] = field(default_factory=deque)
    _stopping: bool = False

    def __post_init__(self) -> None:
        parts = (self.config, self.job.team, self.checkpoints, self.progress)
        self._judge = Judge(*parts, retest=self._retest, save=self._save)

    def train(self, resumed_step: int) -> None:
        last_step = self.config.training.steps
        with closing(self.batches.prefetch(self.progress.batch_of(resumed_step + 1))) as batches:
            for step, batch in enumerate(batches, resumed_step + 1):
                with profiled(self.config.profile, step, self.job.rank, self.job.device, self.run.profiles):
                    self._unread.append(self._step(step, batch.to(self.job.device)))
                saves = step == last_step or _due(step, self.config.checkpoint.interval)
                self._read_outcomes(leave=0 if saves or self._validates(step) else self.lag)
                if self._stopping or step == last_step:
                    break
                if saves and not self._judge.watch.troubled:
                    self._save(step)
        self._read_outcomes(leave=0)
        is_good = step == last_step and self._judge.judge_last_weights(step)
        self._save(step)
        if is_good:
            self.checkpoints.approve(step)
        self.checkpoints.wait()
        if self.checkpoints.saved_step != step:
            failure, resume = self.checkpoints.failure, self.checkpoints.describe_resume()
            raise RunFailed(f"Step {step} could not be saved: {failure}\n{resume}")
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
            self._stopping |= outcome.stop_requested
            extra = self._verdict(outcome)
            if self._validates(step):
                extra["validation_loss"] = self._validate()
            routine = _due(step, self.config.metrics.interval) or step in (1, self.config.training.steps)
            if self.reporter and (routine or extra or outcome.health):
                self.reporter.report(outcome, **extra)
            self._judge.stop_if_hopeless(step, lambda: not all(later.skipped for later in self._unread))

    def _verdict(self, outcome: Outcome) -> dict[str, Any]:
        """What the step's metrics say of trouble."""
        step = outcome.step
        if outcome.skipped:
            batch = self._batch(step).to(self.job.device)
            fault = first_fault(self.model, batch, self.job.layout.micro_batch, self._health_sample(step))
            self._judge.note_skip(step, fault)
            return {"skipped": fault}
        self._judge.note_loss(step, outcome.loss)
        return {"exploded": True} if self._judge.watch.troubled else {}

    def _batch(self, step: int) -> Batch:
        return self.batches.at(self.progress.batch_of(step))

    def _retest(self, step: int) -> float:
        """Today's loss on the batch of `step`. It is too rare to be worth a compilation."""
        with torch.compiler.set_stance("force_eager"):
            return self._evaluate([self._batch(step)])

    def _validates(self, step: int) -> bool:
        interval = self.config.validation.interval
        if self.validation_batches is None or not interval:
            return False
        return _due(step, interval) or step == self.config.training.steps

    def _validate(self) -> float:
        assert self.validation_batches is not None
        return self._evaluate(self.validation_batches.first(self.config.validation.batches))

    def _evaluate(self, batches: Iterable[Batch]) -> float:
        began = time.perf_counter()
        self.model.eval()
        device, micro_batch = self.job.device, self.job.layout.micro_batch
        loss = mean_loss(
            self.model, (part for batch in batches for part in batch.to(device).split(micro_batch))
        )
        self.model.train()
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # No backward follows to do it.
        on_host = loss.item()
        if self.reporter:
            self.reporter.exclude(time.perf_counter() - began)
        return on_host

    def _save(self, step: int) -> None:
        if self.reporter:
            self.reporter.sync()
        self.checkpoints.save(step, self.progress)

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
