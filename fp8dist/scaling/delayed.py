"""Casts with a history's scale, in eager mode and from a compiled graph."""

from functools import partial

from torch import Tensor

from .._torch.internals import (
    backward_ends_pass,
    backward_reaches_weights,
    bookkeeping,
    has_no_data,
    in_autograd_function,
    in_backward,
)
from ..cast.hardware import used_on_this_stream
from ..cast.opaque import opaque
from ..cast.operands import Casts, Source, Target, stored
from ..cast.quantize import casts_of
from .history import GRAD_OUTPUT, INPUT, AmaxHistory
from .passes import Use


def delayed_casts(
    source: Source,
    history: AmaxHistory,
    row: int,
    straight: Target | None,
    flipped: Target | None,
    use: Use,
    is_compiled: bool = False,
) -> Casts:
    like, cohort, passes = stored(source), history.cohort, history.passes
    if use == "frozen":
        # Perhaps no gradient comes to end its step, so it takes the current amax until it trains again.
        passes.is_stale = True
        return casts_of(source, straight, flipped)
    if row == GRAD_OUTPUT and not backward_reaches_weights():
        passes.was_a_trial = not passes.is_answered
        return casts_of(source, straight, flipped)
    with bookkeeping(like):
        history.on(like.device)
        if row == GRAD_OUTPUT:
            cohort.note_gradient(history)
        elif in_backward():
            passes.recomputes = True
        else:
            cohort.roll_if_due(history)
            if passes.was_a_trial:
                # No training step. A pipeline makes such a pass on uninitialised memory, to learn its shapes.
                history.recorded.zero_()
            passes.begin(use, is_compiled or use == "replayed")
        if history.scales and not history.is_filled[row]:
            # The only wait for the device: once, after the first step.
            history.is_filled[row] = has_no_data(like) or bool(history.amaxes[row, 0] > 0)
        scale = history.scales[row] if history.is_filled[row] and passes.trust_history(use) else None
        if scale is not None and cohort.is_rolled_by_fsdp:
            used_on_this_stream(scale)
        # Recording is a maximum, so a recomputation records nothing new.
        observed = history.recorded[row : row + 1] if use == "training" else None
    straight = straight and straight._replace(scale=scale, observed=observed)
    flipped = flipped and flipped._replace(scale=scale, observed=observed)
    return casts_of(source, straight, flipped)


# The history stays outside the graph, so filling it causes no second compilation.
@partial(opaque, has_state=True)
def compiled_delayed_casts(
    source: Source, handle: Tensor, row: int, straight: Target | None, flipped: Target | None, use: Use
) -> Casts:
    # A handle that was copied, or that outlived its model, leads nowhere. The current amax is always right.
    history = None if has_no_data(handle) else getattr(handle.untyped_storage(), "history", lambda: None)()
    if history is None:
        return casts_of(source, straight, flipped)
    # torch 2.11 keeps a graph after its weights are frozen.
    if (layer := history.layer and history.layer()) is not None and not layer.weight.requires_grad:
        use = "frozen"
    use = "replayed" if use == "evaluating" and in_autograd_function() else use
    casts = delayed_casts(source, history, row, straight, flipped, use, is_compiled=True)
    if row != INPUT and backward_ends_pass():
        history.passes.land(None)
    # The graph may write over what it is given.
    straight_cast, flipped_cast = (cast and cast._replace(scale=cast.scale.clone()) for cast in casts[:2])
    return Casts(straight_cast, flipped_cast, casts.byproducts)
