"""The training loop."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NoReturn

import torch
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
from .run.continuation import Progress
from .run.directory import RunDirectory
from .run.job import Job
from .run.retry import Diverged, retry_settings
from .run.watch import LossWatch
from .step import mean_loss, train_step

logger = logging.getLogger(__name__)

_RAISED_STEPS_TO_WARN = 50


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
    _last_update: int = 0
    _trouble: str = ""
    """What was wrong with the last step that was skipped or had exploded."""

    @property
    def _watch(self) -> LossWatch:
        self.progress.watch = self.progress.watch or LossWatch.for_vocabulary(self.config.model.vocab_size)
        return self.progress.watch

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
                if saves and not self._watch.troubled:
                    self._save(step)
        self._read_outcomes(leave=0)
        is_good = step == last_step and self._judge_last_weights(step)
        self._save(step)
        if is_good:
            self.checkpoints.approve(step)
        self.checkpoints.wait()
        if self.checkpoints.saved_step != step:
            raise RunFailed(
                f"Step {step} could not be saved: {self.checkpoints.failure}\n{self._same_command()}"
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
            self._stopping |= outcome.stop_requested
            extra = self._diagnose_skip(step) if outcome.skipped else self._judge_loss(step, outcome.loss)
            if self._validates(step):
                extra["validation_loss"] = self._validate()
            routine = _due(step, self.config.metrics.interval) or step in (1, self.config.training.steps)
            if self.reporter and (routine or extra or outcome.health):
                self.reporter.report(outcome, **extra)
            if self._watch.troubled >= self.config.training.max_skipped_steps:
                self._fail(step, f"{self._watch.troubled} steps in a row, up to step {step}, went wrong")

    def _diagnose_skip(self, step: int) -> dict[str, Any]:
        self._watch.observe_skip()
        batch = self._batch(step).to(self.job.device)
        fault = first_fault(self.model, batch, self.job.layout.micro_batch, self._health_sample(step))
        self._trouble = f"Step {step} was skipped for a non-finite value: {fault}"
        logger.warning("%s", self._trouble)
        if self._watch.exploded_at:
            self._trouble += f". The loss had exploded at step {self._watch.exploded_at}"
        return {"skipped": fault}

    def _judge_loss(self, step: int, loss: float) -> dict[str, Any]:
        watch, self._last_update = self._watch, step
        if watch.observe(step, loss, self._retest):
            self.checkpoints.approve(step - 1)
        if watch.troubled:
            self._trouble = self._explosion(f"at step {step}", loss)
            logger.warning("%s", self._trouble)
            return {"exploded": True}
        if watch.raised == _RAISED_STEPS_TO_WARN:
            self._warn_of_rise(f"The loss has been raised for {watch.raised} steps", watch.best, loss)
        return {}

    def _judge_last_weights(self, step: int) -> bool:
        """Whether they are sound. No later step will show it, so they get a batch of their own."""
        watch = self._watch
        if watch.troubled:
            self._fail(step, f"The run's last {watch.troubled} step(s) went wrong")
        if not watch.usual_step:
            return False
        loss = self._retest(watch.usual_step)
        if watch.is_ruinous(loss) or (watch.exploded_at and not watch.is_sound(loss)):
            self._trouble = self._explosion(f"after step {step}", loss)
            self._fail(step, "The run ended with weights that are of no use")
        if watch.is_worse(loss):
            self._warn_of_rise("The last weights are worse than earlier ones", watch.usual_loss, loss)
        return watch.is_sound(loss)

    def _explosion(self, when: str, loss: float) -> str:
        before = f"{self._watch.usual_loss:.4g} at step {self._watch.usual_step}"
        return f"The loss has exploded, from {before} to {loss:.4g} {when}"

    def _warn_of_rise(self, what: str, before: float, now: float) -> None:
        kept = self.checkpoints.fallback()
        logger.warning(
            "%s: from %.4g to %.4g.%s", what, before, now, f" {kept.folder} is kept." if kept else ""
        )

    def _fail(self, step: int, headline: str) -> NoReturn:
        """Leaves the best checkpoint there is for the same command, and says how to go further back."""
        watch, checkpoints = self._watch, self.checkpoints
        is_sound = is_ruined = False
        if watch.usual_step:
            loss = self._retest(watch.usual_step)
            is_sound, is_ruined = watch.is_sound(loss), watch.is_ruinous(loss)
        first_suspect, watch.troubled = step - watch.troubled, 0
        has_moved_on = not all(outcome.skipped for outcome in self._unread)
        checkpoints.wait()
        if is_ruined:
            checkpoints.set_aside(first_suspect)
        elif is_sound and self._last_update > checkpoints.saved_step and not has_moved_on:
            self._save(self._last_update)  # The skipped steps have left these weights as they were.
        start = checkpoints.fallback()
        settings = self.job.team.first(lambda: retry_settings(self.config, start))
        way_back = f"go back to step {start.step}" if start else "start again"
        account = [f"{headline}. {self._trouble}."]
        if not is_ruined and self.config.float8.enabled:
            account += ["If one layer is at fault, float8.skip keeps it out of FP8."]
        account += [self._same_command(), f"To {way_back} with a lower learning rate, in a new folder"]
        raise Diverged("\n".join(account), settings)

    def _same_command(self) -> str:
        step = self.checkpoints.saved_step
        return f"The same command resumes from step {step}." if step else "There is no checkpoint to resume."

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
