"""Delayed scaling: casts record their amax, and the next forward pass turns those into scales.

A scale stays fixed from one forward pass to the end of its backward pass, and recording is a maximum.
So recomputing a cast gives the same bytes and records nothing new.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._torch.internals import bookkeeping, copy_each, has_no_data, in_backward, outside_fake_mode
from ..cast.definition import FP32_MAX, scale_for
from ..cast.hardware import used_on_this_stream
from ..cast.opaque import opaque
from ..cast.operands import Casts, Source, Target, stored
from ..cast.quantize import casts_of
from ..recipe import Recipe
from .amax import max_across_ranks, mesh_groups

INPUT, GRAD_OUTPUT = 0, 1

_keys = itertools.count()
_by_key: "weakref.WeakValueDictionary[int, AmaxHistory]" = weakref.WeakValueDictionary()
# Strong references, in backward's order: every rank of a mesh must roll the same list.
_awaiting_roll: dict["AmaxHistory", None] = {}


class AmaxHistory:
    """One layer's history. It is no buffer, so the state dict and `.to(dtype)` leave it alone."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.history is not None
        self.recipe, self.settings = recipe, recipe.history
        self.mesh: DeviceMesh | None = None
        self.is_rolled_by_fsdp = False
        # A row for INPUT and one for GRAD_OUTPUT: this step's amax, then earlier ones, newest first.
        self._table: Tensor | None = None
        self._scales: Sequence[Tensor] = ()
        self._is_filled = [False, False]
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()
        if self._table is not None:
            _awaiting_roll[self] = None

    def _register(self) -> None:
        key = next(_keys)
        _by_key[key] = self
        with outside_fake_mode():
            # A tensor, so that layers share one compiled graph.
            self.handle = torch.tensor(key, device="cpu")

    def table(self, device: torch.device) -> Tensor:
        if self._table is None or self._table.is_meta != (device.type == "meta"):
            self._table = torch.zeros(2, 1 + self.settings.length, dtype=torch.float32, device=device)
            self._scales, self._is_filled = (), [False, False]
        elif self._table.device != device:
            self._table = self._table.to(device)
            self._scales = [scale.to(device) for scale in self._scales]
        return self._table

    def quantize(
        self, row: int, source: Source, straight: Target | None, flipped: Target | None, records: bool
    ) -> Casts:
        like = stored(source)
        with bookkeeping(like):
            table = self.table(like.device)
            if row == GRAD_OUTPUT and not self.is_rolled_by_fsdp:
                _awaiting_roll[self] = None
            elif self in _awaiting_roll and not in_backward():
                roll(
                    [h for h in _awaiting_roll if h.mesh == self.mesh and h._is_on(like.device)], like.device
                )
            if self._scales and not self._is_filled[row]:
                # The only wait for the device: once, after the first step.
                self._is_filled[row] = has_no_data(table) or bool(table[row, 1] > 0)
            scale = self._scales[row] if self._is_filled[row] else None
            if scale is not None and self.is_rolled_by_fsdp:
                used_on_this_stream(scale)
            observed = table[row : row + 1, :1] if records else None
        straight = straight and straight._replace(scale=scale, observed=observed)
        flipped = flipped and flipped._replace(scale=scale, observed=observed)
        return casts_of(source, straight, flipped)

    def load(self, amaxes: Tensor, device: torch.device, trusted: bool) -> None:
        """Takes a saved history. An untrusted one is first used after the next step has added to it."""
        table = self.table(device)
        table[:, 0], table[:, 1:] = 0, amaxes
        self._is_filled = [False, False]
        self._scales = _scales(table[None, :, 1:], self.recipe)[0] if trusted else ()

    def _is_on(self, device: torch.device) -> bool:
        return self._table is not None and self._table.device == device


def roll(
    histories: Sequence[AmaxHistory],
    device: torch.device,
    also: Sequence[tuple[Tensor, Sequence[dist.ProcessGroup]]] = (),
) -> list[Tensor]:
    """Moves recorded amaxes into their histories. The parts in `also` are reduced in the same collectives."""
    alike: dict[tuple[Recipe, DeviceMesh | None], list[AmaxHistory]] = {}
    for history in histories:
        _awaiting_roll.pop(history, None)
        alike.setdefault((history.recipe, history.mesh), []).append(history)
    stacks = [torch.stack([history.table(device) for history in batch]) for batch in alike.values()]
    recorded = [(s[:, :, 0].flatten(), mesh_groups(mesh)) for s, (_, mesh) in zip(stacks, alike, strict=True)]
    reduced = max_across_ranks([*also, *recorded])
    for batch, tables, latest in zip(alike.values(), stacks, reduced[len(also) :], strict=True):
        _push(batch, tables, latest.view(-1, 2, 1))
    return reduced[: len(also)]


def _push(histories: list[AmaxHistory], tables: Tensor, latest: Tensor) -> None:
    earlier = tables[:, :, 1:]
    # Until a backward pass has come, the step is not over.
    step_is_over = latest[:, GRAD_OUTPUT:] > 0
    is_usable = step_is_over & (latest > 0) & latest.isfinite()
    amaxes = torch.where(is_usable, torch.cat([latest, earlier[:, :, :-1]], 2), earlier)
    updated = torch.cat([torch.where(step_is_over, 0.0, tables[:, :, :1]), amaxes], 2)
    copy_each([history.table(tables.device) for history in histories], list(updated))
    for history, scales in zip(histories, _scales(amaxes, histories[0].recipe), strict=True):
        history._scales = scales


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


# The history stays outside compiled graphs. Since recording twice equals recording once, the compiler
# may treat this as a pure function, and filling the history causes no second compilation.
@partial(opaque, has_state=True)
def delayed_casts(
    source: Source, handle: Tensor, row: int, straight: Target | None, flipped: Target | None, records: bool
) -> Casts:
    if has_no_data(handle):
        return casts_of(source, straight, flipped)
    casts = _by_key[int(handle)].quantize(row, source, straight, flipped, records)
    # The graph may write over what it is given.
    straight_cast, flipped_cast = (cast and cast._replace(scale=cast.scale.clone()) for cast in casts[:2])
    return Casts(straight_cast, flipped_cast, casts.byproducts)
