"""Applies a layer's recipe to its operands."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from . import reference
from .history import GRAD_OUTPUT, INPUT, AmaxHistory, delayed_cast
from .operands import Quantized, Rounded, Source, Target
from .quantize import quantize, quantize_both_ways
from .recipe import WHOLE, Recipe, Role

Probe = Callable[[Role, Source, Quantized], None]


class Caster(NamedTuple):
    """A layer's recipe and state for one call. A tuple, so that it can enter a compiled graph."""

    recipe: Recipe
    # In a compiled graph, the history's handle.
    history: AmaxHistory | Tensor | None = None
    records_history: bool = False
    static_input_scale: Tensor | None = None
    probe: Probe | None = None

    def input(self, source: Source) -> Quantized:
        cast = self.recipe.input
        if self.static_input_scale is not None:
            result: Quantized | None = quantize(source, Target(cast.dtype, WHOLE, self.static_input_scale))
        else:
            result, _ = self._both_ways(INPUT, source, Target(cast.dtype, cast.tile), None)
        assert result is not None
        return self._probed("input", source, result)

    def weight(self, source: Source) -> Quantized:
        cast = self.recipe.weight
        return self._probed("weight", source, quantize(source, Target(cast.dtype, cast.tile)))

    def gradient_target(self, fold: Tensor | None = None) -> Target:
        return Target(self.recipe.grad_output.dtype, self.recipe.grad_output.tile, fold=fold)

    def gradient(
        self, source: Source, straight: Target | None, flipped: Target | None
    ) -> tuple[Quantized | None, Quantized | None]:
        """The output gradient for the input's gradient, and transposed for the weight's."""
        if isinstance(source, Quantized):
            return quantize_both_ways(source, straight, flipped)
        result, result_t = self._both_ways(GRAD_OUTPUT, source, straight, flipped)
        if self.probe is not None and (either := result or (result_t and result_t.t())):
            is_folded = any(t is not None and t.fold is not None for t in (straight, flipped))
            self.probe(
                "grad_output", source, quantize(source, self.gradient_target()) if is_folded else either
            )
        return result, result_t

    def _both_ways(
        self, row: int, source: Source, straight: Target | None, flipped: Target | None
    ) -> tuple[Quantized | None, Quantized | None]:
        target = straight or flipped
        if self.history is None or target is None:
            return quantize_both_ways(source, straight, flipped)
        if any(t is not None and t.fold is not None for t in (straight, flipped)):
            # The history knows the unfolded tensor's range, so that is cast first.
            unfolded, _ = self._both_ways(row, source, target._replace(fold=None), None)
            assert unfolded is not None
            return quantize_both_ways(unfolded, straight, flipped)
        if isinstance(self.history, AmaxHistory):
            return self.history.quantize(row, source, straight, flipped, self.records_history)
        if isinstance(source, Rounded):
            source = source.data.to(source.dtype)
        matrix = source if isinstance(source, Tensor) else reference.values(source)
        data, scale = delayed_cast(matrix, self.history, row, target.dtype, self.records_history)
        result = Quantized(data, scale, WHOLE)
        return straight and result, flipped and result.t()

    def _probed(self, role: Role, source: Source, result: Quantized) -> Quantized:
        if self.probe is not None:
            self.probe(role, source, result)
        return result
