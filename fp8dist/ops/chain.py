"""Runs linear layers and the stages between them as one autograd function, on our own kernels.

No stage writes a matrix that the next would only cast. Forward, a stage is the source of the next layer's
input cast. Backward, it is the source of the earlier layer's two gradient casts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from .._torch.internals import with_shape
from ..cast.opaque import launching_after, own_kernels
from ..cast.operands import (
    Flattened,
    Matrix,
    Producer,
    Quantized,
    Source,
    Target,
    as_matrix,
    shape_of,
    stored,
)
from ..cast.quantize import materialize
from ..layers import passes
from ..layers.autograd import first_order, save_record, saved_record
from ..layers.caster import Caster
from ..layers.passes import Backward, Linear, compute_dtype
from ..tensor import Float8Tensor, Guard, matrix_of, plain


@dataclass
class Forward:
    """What a stage is given, and leaves for the next."""

    value: Any
    residual: Matrix | None
    # The dtype that `value` has or stands for.
    dtype: torch.dtype
    needs_grad: bool
    # That of the layer which reads this stage's result, if it takes FP8.
    reader: Caster | None = None
    reader_is_in_chain: bool = False
    # Gives `value` again from what backward keeps anyway.
    origin: Source | None = None

    def write(self, source: Producer) -> tuple[Any, ...]:
        """Makes `source` the value, and returns its by-passes."""
        self.value, byproducts = self.reader.input(source) if self.reader else materialize(source, self.dtype)
        return byproducts


@dataclass
class Gradients:
    """The same for backward."""

    value: Any
    residual: Tensor | None
    # How the layer before this stage will cast `value`, if from its current amax.
    targets: Sequence[Target | None] = (None, None)
    # How the layer after this stage wants its input again, as a by-product of that cast.
    recast_input: Target | None = None


# A norm's gradient is the residual stream's, whose columns are alike enough to be cast once. An activation's
# cast can write its output again, as a by-product.
Kind = Literal["norm", "activation", "other"]


class SavedStage(Protocol):
    @property
    def kind(self) -> Kind: ...

    def backward(self, gradients: Gradients) -> tuple[Tensor | None, ...]:
        """Moves `gradients` to the stage's input, and returns those of its parameters."""


class Stage(Protocol):
    @property
    def parameters(self) -> tuple[Tensor | None, ...]: ...

    def forward(self, flow: Forward) -> SavedStage: ...


def run_chain(
    stages: Sequence[Stage | Linear],
    x: Tensor,
    residual: Tensor | None = None,
    reader: Caster | None = None,
    gives_residual: bool = False,
) -> tuple[Tensor, ...]:
    """The last stage's results and, if asked, the residual stream. No two stages but layers are adjacent.

    With a `reader`, the result is that layer's FP8 input. A layer that comes first saves `x` itself, which
    costs nothing after attention.
    """
    parameters = [parameter for stage in stages for parameter in _parameters(stage)]
    return _Chain.apply(stages, reader, gives_residual, torch.is_grad_enabled(), x, residual, *parameters)


_SETTINGS = 4
_ROUNDED = Guard(
    "this module writes FP8 for the next layer of its nn.Sequential, and something else reads the result. "
    "For exact values, call it with into=nn.Identity()."
)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stages: Sequence[Stage | Linear],
        reader: Caster | None,
        gives_residual: bool,
        grad_enabled: bool,
        x: Tensor,
        residual: Tensor | None,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        needs = iter([grad_enabled and needed for needed in ctx.needs_input_grad[_SETTINGS:]])
        first = matrix_of(x) if isinstance(stages[0], Linear) else Flattened(plain(x))
        stream = None if residual is None else as_matrix(plain(residual))
        flow = Forward(first, stream, x.dtype, next(needs) | next(needs))
        flow.origin = x.origin if isinstance(x, Float8Tensor) else first
        saved: list[Any] = []
        with own_kernels():
            for stage, following in zip(stages, [*stages[1:], None], strict=True):
                needed = tuple(next(needs) for _ in _parameters(stage))
                if isinstance(stage, Linear):
                    saved.append(_multiply(stage, flow, needed, following))
                else:
                    flow.reader, flow.origin = _reader(following) if following else reader, None
                    flow.reader_is_in_chain = following is not None
                    saved.append(stage.forward(flow))
                flow.needs_grad |= any(needed)
        save_record(ctx, tuple(saved), (x, residual, *parameters))
        ctx.shape, ctx.dtype, ctx.gives_residual = x.shape, x.dtype, gives_residual
        ctx.counts = [len(_parameters(stage)) for stage in stages]
        results = _results(flow, x.shape[:-1])
        if not gives_residual:
            return results
        if flow.residual is first:
            return *results, x
        assert isinstance(flow.residual, Tensor)
        # A view, so that autograd refuses a write to what a norm has saved.
        return *results, flow.residual.view(*x.shape[:-1], flow.residual.shape[1])

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        records = saved_record(ctx)
        saved = [
            Backward(each, casts_once=following is None or _kind(following) == "norm")
            if isinstance(each, passes.Saved)
            else each
            for each, following in zip(records, [*records[1:], None], strict=True)
        ]
        residual = as_matrix(plain(grads[-1])) if ctx.gives_residual else None
        as_given = matrix_of if isinstance(saved[-1], Backward) else lambda grad: as_matrix(plain(grad))
        values = tuple(as_given(grad) for grad in grads[: len(grads) - ctx.gives_residual])
        flow = Gradients(values[0] if len(values) == 1 else values, residual)
        found = [(None,) * count for count in ctx.counts]
        with own_kernels():
            _differentiate(saved, flow, found, ctx.dtype)
        needs_x, needs_residual = ctx.needs_input_grad[_SETTINGS : _SETTINGS + 2]
        return (
            *[None] * _SETTINGS,
            with_shape(flow.value, ctx.shape) if needs_x else None,
            with_shape(flow.residual, (*ctx.shape[:-1], flow.residual.shape[1])) if needs_residual else None,  # type: ignore[union-attr,arg-type]
            *(grad for grads in found for grad in grads),
        )


def _multiply(layer: Linear, flow: Forward, needed: tuple[bool, ...], following: Any) -> passes.Saved:
    layer.check(shape_of(flow.value), flow.dtype, stored(flow.value).device)
    for_kernel = following is not None and not isinstance(following, Linear)
    flow.value, saved = passes.forward(layer, flow.value, (flow.needs_grad, *needed), flow.origin, for_kernel)
    flow.dtype, flow.origin = saved.dtype, None
    return saved


def _differentiate(saved: list[Any], flow: Gradients, found: list[Any], dtype: torch.dtype) -> None:
    """Fills `found` with each stage's parameter gradients, and leaves the input's in `flow`."""
    # The layer whose input the next cast writes again, as a by-product.
    waiting: int | None = None

    def finish_waiting(byproducts: tuple[Any, ...]) -> None:
        if waiting is not None:
            found[waiting] = saved[waiting].parameter_gradients(*byproducts)

    for index in reversed(range(len(saved))):
        stage, earlier = saved[index], saved[index - 1] if index else None
        if isinstance(stage, Backward):
            finish_waiting(stage.take(flow.value))
            follows_stage = earlier is not None and not isinstance(earlier, Backward)
            flow.value = None  # Freed before the product is allocated.
            flow.value = stage.input_gradient(for_kernel=follows_stage)
            is_byproduct = flow.value is not None and _kind(earlier) == "activation"
            if index > 1 and is_byproduct:
                # Only a cast that transposes is sure to take blocks that hold a transposed tile.
                is_byproduct = saved[index - 2].targets[1] is not None
            flow.recast_input = stage.recast_input if is_byproduct else None
            waiting = index if flow.recast_input else None
            if waiting is None:
                found[index] = stage.parameter_gradients()
            if flow.value is None:
                return
        else:
            flow.targets = earlier.targets_for_producer if isinstance(earlier, Backward) else (None, None)
            found[index] = stage.backward(flow)
    if not isinstance(flow.value, Tensor):
        with launching_after(stored(flow.value)):
            flow.value, byproducts = materialize(flow.value, dtype)
        finish_waiting(byproducts)


def _results(flow: Forward, leading: tuple[int, ...]) -> tuple[Tensor, ...]:
    if isinstance(flow.value, Quantized):
        dtype = compute_dtype(flow.dtype, flow.value.data.device)
        result = Float8Tensor.from_matrix(flow.value, (*leading, flow.value.data.shape[1]), dtype)
        result.guard = _ROUNDED if flow.reader and flow.reader.is_implied else None
        result.origin = flow.origin  # type: ignore[assignment]
        return (result,)
    matrices = flow.value if isinstance(flow.value, tuple) else (flow.value,)
    return tuple(with_shape(matrix, (*leading, matrix.shape[1])) for matrix in matrices)


def _kind(saved: Any) -> Kind | None:
    return getattr(saved, "kind", None)


def _parameters(stage: Stage | Linear) -> tuple[Tensor | None, ...]:
    return (stage.weight, stage.bias) if isinstance(stage, Linear) else stage.parameters


def _reader(layer: Any) -> Caster | None:
    return None if layer.caster.recipe.high_precision_weight_grad else layer.caster
