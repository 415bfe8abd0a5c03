"""Tells from the losses whether the weights are sound, worse than they were, or ruined."""

import math
from collections.abc import Callable

import pydantic

_MARGIN = 1.0
"""In nats: far above the noise of pretraining, and far below the fall to the loss of a unigram model."""
_NEAR_GUESS = 0.1
_AVERAGED_STEPS = 20


class LossWatch(pydantic.BaseModel):
    """It is saved with each checkpoint, and begins anew where the data changes.

    A `ruinous` loss can stop a run, so it counts only if the weights now also fail a batch that they
    did well on. A loss that is merely not `sound` costs at most the room for one more checkpoint.
    """

    guess: float
    """The loss of a uniform guess."""
    first: float = 0
    mean: float = 0
    best: float = 0
    """The lowest `mean` so far."""
    steps: int = 0
    """Steps that have entered `mean`."""
    usual_step: int = 0
    """The last step whose loss was not raised."""
    usual_loss: float = 0
    raised: int = 0
    """Steps in a row whose loss was raised."""
    troubled: int = 0
    """Steps in a row that were skipped, or whose loss had exploded."""
    exploded_at: int = 0
    """The first step of an explosion from which the loss has not recovered."""

    @classmethod
    def for_vocabulary(cls, size: int) -> "LossWatch":
        return cls(guess=math.log(size))

    def is_ruinous(self, loss: float) -> bool:
        """NaN, twice that of a guess, or a guess's to the digit, as when a norm overflows to zeros."""
        is_blank = math.isclose(loss, self.guess, rel_tol=1e-5) and self.usual_loss < self.guess - _NEAR_GUESS
        return (self.steps > 0 and is_blank) or not loss <= 2 * max(self.guess, self.first)

    def is_sound(self, loss: float) -> bool:
        """Near the best so far, and no worse than an untrained model."""
        untrained = min(max(self.first, self.guess) + _NEAR_GUESS, self.guess + _MARGIN)
        return loss <= min(self.best + _MARGIN, untrained) and not self.is_ruinous(loss)

    def is_worse(self, retested: float) -> bool:
        """Given today's loss on the batch of `usual_step`."""
        return not retested <= min(self.usual_loss + _MARGIN, max(self.usual_loss, self.guess) + _NEAR_GUESS)

    def observe_skip(self) -> None:
        self.troubled += 1

    def observe(self, step: int, loss: float, retest: Callable[[int], float]) -> bool:
        """Whether `step` began with sound weights. `retest` gives today's loss on a step's batch."""
        self.first = self.first or loss
        extreme = self.is_ruinous(loss)
        if extreme and self.is_ruinous(retest(self.usual_step)):
            self.troubled += 1
            self.exploded_at = self.exploded_at or step
            return False
        self.troubled = 0
        if not loss:  # A batch in which no token counts says nothing.
            return False

        settling = self.steps < _AVERAGED_STEPS
        raised = self.steps > 0 and loss > self.best + _MARGIN
        if raised and settling and not (extreme or self.raised):
            raised = self.is_worse(retest(self.usual_step))  # So far, `best` may be one easy batch.
        if not (extreme or (raised and settling)):
            self.steps += 1
            self.mean += (loss - self.mean) / min(self.steps, _AVERAGED_STEPS)
            self.best = self.mean if settling else min(self.best, self.mean)
        if raised or extreme:
            self.raised += 1
            return False
        self.usual_step, self.usual_loss, self.raised = step, loss, 0
        if is_sound := self.is_sound(loss):
            self.exploded_at = 0
        return is_sound
