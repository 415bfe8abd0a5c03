"""Applies a layer's recipe to its operands."""

from typing import Any, NamedTuple

from torch import Tensor

from .._torch.internals import backward_ends_pass, in_backward
from ..cast.opaque import own_kernels
from ..cast.operands import Casts, Quantized, Source, Target
from ..cast.quantize import casts_of, quantize
from ..recipe import WHOLE, Recipe, Role
from ..scaling.delayed import compiled_delayed_casts, delayed_casts
from ..scaling.history import GRAD_OUTPUT, INPUT, AmaxHistory
from ..scaling.passes import Flight, Use
from ..weights.state import Probe


class Caster(NamedTuple):
    """A layer's recipe and state for one pass. A tuple, so that it can enter a compiled graph."""

    recipe: Recipe
    probe: Probe | None = None
    static_input_scale: Tensor | None = None
    # In a compiled graph, the history's handle.
    history: AmaxHistory | Tensor | None = None
    use: Use = "evaluating"
    flight: Flight | None = None
    # For a producer: `convert` chose this reader, so the user may not expect FP8.
    is_implied: bool = False

    def in_flight(self) -> "Caster":
        """For a pass that backward will follow. Until then, or until this is freed, the history waits."""
        if isinstance(self.history, AmaxHistory) and self.use == "training" and not in_backward():
            return self._replace(flight=self.history.passes.take_off())
        return self

    def input(self, source: Source) -> tuple[Quantized, tuple[Any, ...]]:
        """The cast, and the source's by-products."""
        cast = self.recipe.input
        if self.static_input_scale is not None:
            casts = casts_of(source, Target(cast.dtype, WHOLE, self.static_input_scale), None)
        else:
            casts = self._both_ways(INPUT, source, Target(cast.dtype, cast.tile), None)
        assert casts.straight is not None
        return self._probed("input", source, casts.straight), casts.byproducts

    def weight(self, source: Source) -> Quantized:
        cast = self.recipe.weight
        return self._probed("weight", source, quantize(source, Target(cast.dtype, cast.tile)))

    def gradient_target(self, fold: Tensor | None = None) -> Target:
        return Target(self.recipe.grad_output.dtype, self.recipe.grad_output.tile, fold=fold)

    def gradient(self, source: Source, straight: Target | None, flipped: Target | None) -> Casts:
        """The output gradient for the input's gradient, and transposed for the weight's."""
        is_cast = isinstance(source, Quantized)
        is_training = isinstance(self.history, AmaxHistory) and self.use == "training"
        if is_training and (self.flight or not is_cast) and backward_ends_pass():
            self.history.passes.land(self.flight)  # type: ignore[union-attr]
        if is_cast:
            return casts_of(source, straight, flipped and flipped._replace(from_straight=False))
        casts = self._both_ways(GRAD_OUTPUT, source, straight, flipped)
        if self.probe is not None and (either := casts.straight or (casts.flipped and casts.flipped.t())):
            # The cast with no fold is the one that stands for the gradient itself.
            if (straight or flipped).fold is not None:  # type: ignore[union-attr]
                either = quantize(source, self.gradient_target())
            self.probe("grad_output", source, either)
        return casts

    def _both_ways(self, row: int, source: Source, straight: Target | None, flipped: Target | None) -> Casts:
        target = straight or flipped
        if self.history is None or target is None:
            return casts_of(source, straight, flipped)
        if any(t is not None and t.fold is not None for t in (straight, flipped)):
            # The history knows the unfolded tensor's range, so that is cast first.
            unfolded, _, byproducts = self._both_ways(row, source, target._replace(fold=None), None)
            assert unfolded is not None
            return casts_of(unfolded, straight, flipped)._replace(byproducts=byproducts)
        if isinstance(self.history, AmaxHistory):
            return delayed_casts(source, self.history, row, straight, flipped, self.use)
        with own_kernels():
            return compiled_delayed_casts(source, self.history, row, straight, flipped, self.use)

    def _probed(self, role: Role, source: Source, result: Quantized) -> Quantized:
        if self.probe is not None:
            self.probe(role, source, result)
        return result
