"""Delayed scaling's memory: amaxes are recorded, shared between ranks, and rolled into the next scales."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .._torch.internals import (
    after_backward,
    backward_pass_id,
    bookkeeping,
    copy_each,
    outside_fake_mode,
    zero_each,
)
from ..cast.definition import FP32_MAX, scale_for
from ..recipe import Recipe
from .amax import Part, max_across_ranks, mesh_groups
from .passes import Passes

INPUT, GRAD_OUTPUT = 0, 1


class AmaxHistory:
    """One layer's history. It is no buffer, so the state dict and `.to(dtype)` leave it alone."""

    # A row for INPUT and one for GRAD_OUTPUT: the amax since the last roll, and earlier ones, newest first.
    recorded: Tensor
    amaxes: Tensor
    layer: "weakref.ref[Any] | None" = None

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.history is not None
        self.recipe, self.length = recipe, recipe.history.length
        self.mesh: DeviceMesh | None = None
        self.is_split: tuple[bool, ...] = ()
        self.device: torch.device | None = None
        self.scales: Sequence[Tensor] = ()
        self.is_filled, self.has_gradient = [False, False], False
        self.cohort, self.passes = Cohort(), Passes()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"layer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with outside_fake_mode():
            # How a compiled graph finds the history. It is a tensor, so that layers share one graph.
            self.handle = torch.tensor(0, device="cpu")
        self.handle.untyped_storage().history = weakref.ref(self)  # type: ignore[attr-defined]
        self.join(self.cohort)

    def join(self, cohort: "Cohort") -> None:
        self.cohort.members.pop(self, None)
        self.cohort = cohort
        if self.has_gradient or cohort.sums_gradients is not None:
            cohort.members[self] = None

    def on(self, device: torch.device) -> "AmaxHistory":
        if self.device is None or (self.device.type == "meta") != (device.type == "meta"):
            self.recorded, self.amaxes = (
                torch.zeros(2, n, dtype=torch.float32, device=device) for n in (1, self.length)
            )
            self.scales, self.is_filled = (), [False, False]
        elif self.device != device:
            self.recorded, self.amaxes, *self.scales = (
                t.to(device) for t in (self.recorded, self.amaxes, *self.scales)
            )
        self.device = device
        return self

    def is_due(self) -> bool:
        return self.has_gradient and self.passes.are_over()

    def load(self, amaxes: Tensor, device: torch.device, trusted: bool) -> None:
        """Takes a saved history. An untrusted one is first used after the next step has added to it."""
        self.on(device).recorded.zero_()
        self.amaxes = amaxes.to(device, torch.float32, copy=True)
        self.scales = _scales(self.amaxes[None], self.recipe)[0]
        self.is_filled, self.has_gradient, self.passes = [False, False], False, Passes(is_stale=not trusted)


class Cohort:
    """Histories that cross ranks and roll together: those of one `convert`, or of one FSDP root.

    They cross a group only where the plain model has a collective on it too: in the forward pass if the
    group splits the weight, and otherwise at the end of a backward pass in which FSDP sums the gradients.
    """

    def __init__(self, sums_gradients: Callable[[], bool] | None = None) -> None:
        # Only under FSDP.
        self.sums_gradients, self.is_rolled_by_fsdp, self.shared_in = sums_gradients, False, -1
        self.members: dict[AmaxHistory, None] = {}
        self.meshes_with_gradients: set[DeviceMesh | None] = set()

    def __reduce__(self) -> Any:
        return Cohort, ()

    def groups(self, history: AmaxHistory, in_forward: bool) -> list[ProcessGroup]:
        rolls_together = self.is_rolled_by_fsdp or self.sums_gradients is None
        groups = zip(mesh_groups(history.mesh), history.is_split, strict=True)
        return [group for group, is_split in groups if (rolls_together and is_split) == in_forward]

    def note_gradient(self, history: AmaxHistory) -> None:
        history.has_gradient, self.members[history] = True, None
        history.passes.answer()
        self.meshes_with_gradients.add(history.mesh)

    def roll_if_due(self, history: AmaxHistory) -> None:
        """Where FSDP does not. What is in flight can differ between ranks, so it decides no collective."""
        mesh, device, is_local = history.mesh, history.recorded.device, self.sums_gradients is not None
        is_due = history.is_due() if mesh is None or is_local else mesh in self.meshes_with_gradients
        if is_due and not self.is_rolled_by_fsdp:
            self.meshes_with_gradients.discard(mesh)
            roll(rolled := [h for h in self.members if h.mesh == mesh and h.device == device], device)
            for each in rolled if mesh is None else ():
                if not each.has_gradient:
                    del self.members[each]

    def share_after_backward(self, device: torch.device, *_: Any) -> None:
        assert self.sums_gradients is not None
        if self.shared_in != backward_pass_id() and self.sums_gradients():
            self.shared_in = backward_pass_id()
            after_backward(partial(self._share, device, _alike(list(self.members))))

    def _share(self, device: torch.device, batches: list[list[AmaxHistory]]) -> None:
        with bookkeeping(batches[0][0].on(device).recorded):
            recorded = [[history.on(device).recorded for history in batch] for batch in batches]
            groups = [self.groups(batch[0], False) for batch in batches]
            reduced = max_across_ranks(
                [(torch.cat(r).flatten(), g) for r, g in zip(recorded, groups, strict=True)]
            )
            copy_each([each for batch in recorded for each in batch], list(torch.cat(reduced).view(-1, 2, 1)))


def roll(histories: Sequence[AmaxHistory], device: torch.device, also: Sequence[Part] = ()) -> list[Tensor]:
    """Moves recorded amaxes into the histories that are due. `also` is reduced in the same collectives."""
    batches = _alike(histories)
    parts = [(_to_roll(batch, device), batch[0].cohort.groups(batch[0], True)) for batch in batches]
    reduced = max_across_ranks([*also, *parts])
    for batch, flat in zip(batches, reduced[len(also) :], strict=True):
        latest, earlier = flat.view(-1, 2, 1), torch.stack([history.amaxes for history in batch])
        is_usable = (latest > 0) & latest.isfinite()
        amaxes = torch.where(is_usable, torch.cat([latest, earlier[:, :, :-1]], 2), earlier)
        for history, own, scales in zip(
            batch, amaxes.unbind(), _scales(amaxes, batch[0].recipe), strict=True
        ):
            history.amaxes, history.scales = own, scales
    if due := [history for history in histories if history.is_due()]:
        zero_each([history.recorded for history in due])
    for history in due:
        history.has_gradient = history.passes.is_stale = False
    return reduced[: len(also)]


def _to_roll(histories: list[AmaxHistory], device: torch.device) -> Tensor:
    """Ranks need not agree on what is due. An inf from one with a pass in flight stops them all."""
    nothing = torch.zeros(2, 1, dtype=torch.float32, device=device)
    waiting = {True: nothing, False: nothing + math.inf}
    rows = [h.recorded if h.on(device).is_due() else waiting[h.passes.are_over()] for h in histories]
    return torch.cat(rows).flatten()


def _alike(histories: Sequence[AmaxHistory]) -> list[list[AmaxHistory]]:
    batches: dict[Any, list[AmaxHistory]] = {}
    for history in histories:
        batches.setdefault((id(history.recipe), history.mesh, history.is_split, history.cohort), []).append(
            history
        )
    return list(batches.values())


def _scales(amaxes: Tensor, recipe: Recipe) -> list[tuple[Tensor, Tensor]]:
    assert recipe.history is not None
    if recipe.history.reduction == "max":
        amax = amaxes.amax(2)
    elif recipe.history.reduction == "mean":
        amax = (amaxes / (amaxes > 0).sum(2, keepdim=True).clamp_min(1)).sum(2)
    else:
        amax = amaxes[:, :, 0]
    amax = (amax * 2**recipe.history.margin).clamp_max(FP32_MAX)
    inputs = scale_for(amax[:, INPUT], recipe.input.dtype)
    grads = scale_for(amax[:, GRAD_OUTPUT], recipe.grad_output.dtype)
    # Four floats apart, which keeps each scale aligned for cuBLAS.
    spaced = (scales.view(-1, 1, 1).repeat(1, 1, 4)[:, :, :1] for scales in (inputs, grads))
    return list(zip(*spaced, strict=True))
