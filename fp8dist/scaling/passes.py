"""Which of a layer's passes are in flight, and whether its history still follows its data.

A recomputation must find the scale that its forward pass had. So a history moves on only when no pass is in
flight: from the layer's forward until its gradient is cast, its graph is freed, or an optimizer steps.
"""

import functools
import weakref
from typing import Any, Literal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

# "replayed" is the first run of a reentrant checkpoint, and "frozen" any pass of a weight with no gradient.
Use = Literal["training", "replayed", "evaluating", "frozen"]

# After this many passes in a row with no gradient, a history no longer stands for the data.
_MOST_UNANSWERED = 8
# Once this many passes in a row have found others in flight, those that look abandoned are given up.
_LONGEST_WAIT = 16

_optimizer_steps = [0]


@functools.cache
def _count_optimizer_steps() -> None:
    @torch.compiler.disable
    def count(*_: Any) -> None:
        _optimizer_steps[0] += 1

    register_optimizer_step_post_hook(count)


class Flight:
    """One pass, which lives in its autograd graph."""

    def __init__(self, number: int) -> None:
        self.number = number


class Passes:
    def __init__(self, is_stale: bool = False) -> None:
        self.is_stale = is_stale
        self.flights: weakref.WeakSet[Flight] = weakref.WeakSet()
        # Compiled and replayed passes leave no graph that could be watched, so they are counted.
        self.counted = self.begun = self.latest_landed = self.step = 0
        self.unanswered = self.evaluations = self.waited = 0
        self.recomputes = self.is_answered = self.was_a_trial = False

    def __reduce__(self) -> Any:
        return Passes, (self.is_stale,)

    def are_over(self) -> bool:
        if self.step != _optimizer_steps[0]:
            self.step, self.counted = _optimizer_steps[0], 0
            self.flights.clear()
        oldest = 0
        if self.waited > _LONGEST_WAIT:
            oldest, self.counted = self.latest_landed, self.counted if self.recomputes else 0
        return not self.counted and not (self.flights and any(each.number > oldest for each in self.flights))

    def begin(self, use: Use, is_counted: bool) -> None:
        """At the cast of the input."""
        are_over = self.are_over()
        self.waited = 0 if are_over else self.waited + 1
        self.is_answered = self.was_a_trial = False
        if not are_over:
            _count_optimizer_steps()
        elif use == "evaluating":
            self.evaluations += 1
        else:
            self.unanswered += 1
            self.is_stale |= self.unanswered > _MOST_UNANSWERED
        self.counted += is_counted and use != "evaluating"

    def take_off(self) -> Flight:
        self.are_over()
        self.begun += 1
        self.flights.add(flight := Flight(self.begun))
        return flight

    def answer(self) -> None:
        self.unanswered = self.evaluations = 0
        self.is_answered, self.was_a_trial = True, False

    def land(self, flight: Flight | None) -> None:
        """At the cast of the gradient."""
        if flight is None:
            self.counted = max(self.counted - 1, 0)
        else:
            self.flights.discard(flight)
            self.latest_landed = max(self.latest_landed, flight.number)

    def trust_history(self, use: Use) -> bool:
        is_left_behind = use == "evaluating" and self.evaluations > _MOST_UNANSWERED
        return not (self.is_stale or is_left_behind)
