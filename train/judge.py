"""What a run does about its losses: which checkpoints are good, when to warn, and when to stop."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from .checkpoint.manager import Checkpoints
from .config import Config
from .run.continuation import Progress
from .run.job import Team
from .run.retry import Diverged, retry_settings
from .run.watch import LossWatch

logger = logging.getLogger(__name__)

_RAISED_STEPS_TO_WARN = 50


@dataclass
class Judge:
    """Every method is collective, and gives all ranks the same verdict."""

    config: Config
    team: Team
    checkpoints: Checkpoints
    progress: Progress
    retest: Callable[[int], float]
    """Today's loss on the batch of a step."""
    save: Callable[[int], None]

    _last_update: int = 0
    _trouble: str = ""
    """What was wrong with the last step that was skipped or had exploded."""

    def __post_init__(self) -> None:
        self.watch = self.progress.watch or LossWatch.for_vocabulary(self.config.model.vocab_size)
        self.progress.watch = self.watch

    def note_skip(self, step: int, fault: str) -> None:
        self.watch.observe_skip()
        self._trouble = f"Step {step} was skipped for a non-finite value: {fault}"
        logger.warning("%s", self._trouble)
        if self.watch.exploded_at:
            self._trouble += f". The loss had exploded at step {self.watch.exploded_at}"

    def note_loss(self, step: int, loss: float) -> None:
        watch, self._last_update = self.watch, step
        if watch.observe(step, loss, self.retest):
            self.checkpoints.approve(step - 1)
        if watch.troubled:
            self._trouble = self._explosion(f"at step {step}", loss)
            logger.warning("%s", self._trouble)
        elif watch.raised == _RAISED_STEPS_TO_WARN:
            self._warn_of_rise(f"The loss has been raised for {watch.raised} steps", watch.best, loss)

    def stop_if_hopeless(self, step: int, has_moved_on: Callable[[], bool]) -> None:
        """`has_moved_on` tells whether a later step has changed the weights already."""
        if (troubled := self.watch.troubled) >= self.config.training.max_skipped_steps:
            self._fail(step, f"{troubled} steps in a row, up to step {step}, went wrong", has_moved_on())

    def judge_last_weights(self, step: int) -> bool:
        """Whether they are sound. No later step will show it, so they get a batch of their own."""
        watch = self.watch
        if watch.troubled:
            self._fail(step, f"The run's last {watch.troubled} step(s) went wrong")
        if not watch.usual_step:
            return False
        loss = self.retest(watch.usual_step)
        if watch.is_ruinous(loss) or (watch.exploded_at and not watch.is_sound(loss)):
            self._trouble = self._explosion(f"after step {step}", loss)
            self._fail(step, "The run ended with weights that are of no use")
        if watch.is_worse(loss):
            self._warn_of_rise("The last weights are worse than earlier ones", watch.usual_loss, loss)
        return watch.is_sound(loss)

    def _explosion(self, when: str, loss: float) -> str:
        before = f"{self.watch.usual_loss:.4g} at step {self.watch.usual_step}"
        return f"The loss has exploded, from {before} to {loss:.4g} {when}"

    def _warn_of_rise(self, what: str, before: float, now: float) -> None:
        kept = self.checkpoints.fallback()
        logger.warning(
            "%s: from %.4g to %.4g.%s", what, before, now, f" {kept.folder} is kept." if kept else ""
        )

    def _fail(self, step: int, headline: str, has_moved_on: bool = False) -> NoReturn:
        """Leaves the best checkpoint there is for the same command, and says how to go further back."""
        watch, checkpoints = self.watch, self.checkpoints
        is_sound = is_ruined = False
        if watch.usual_step:
            loss = self.retest(watch.usual_step)
            is_sound, is_ruined = watch.is_sound(loss), watch.is_ruinous(loss)
        # A step's loss is that of the weights after the step before.
        first_suspect, watch.troubled = step - watch.troubled, 0
        checkpoints.wait()
        if is_ruined:
            checkpoints.set_aside(first_suspect)
        elif is_sound and self._last_update > checkpoints.saved_step and not has_moved_on:
            self.save(self._last_update)  # The skipped steps have left these weights as they were.
        suspects = [first_suspect] * is_ruined + [watch.exploded_at - 1] * bool(watch.exploded_at)
        start = checkpoints.fallback(min(suspects, default=None))
        settings = self.team.first(lambda: retry_settings(self.config, start))
        way_back = f"go back to step {start.step}" if start else "start again"
        account = [f"{headline}. {self._trouble}."]
        if not is_ruined and self.config.float8.enabled:
            account += ["If one layer is at fault, float8.skip keeps it out of FP8."]
        account += [
            checkpoints.describe_resume(),
            f"To {way_back} with a lower learning rate, in a new folder",
        ]
        raise Diverged("\n".join(account), settings)
