"""The one owner of a weight's scale, gather and held cast. docs/design.md draws its states."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._torch import fsdp
from .._torch.dtensors import local_shard
from .._torch.internals import assert_on_device, bookkeeping, in_autograd_function, in_backward
from ..cast.definition import FP8_MAX, scale_for
from ..cast.hardware import used_on_this_stream
from ..cast.operands import Quantized, Source, Target, as_matrix, rounded
from ..cast.quantize import quantize, tile_amax
from ..gemm.layout import padded
from ..recipe import E4M3, Recipe, Role
from ..scaling.history import AmaxHistory, roll
from ..tensor import Float8Tensor, Guard
from .scales import Place
from .shard import last_write

Probe = Callable[[Role, Source, Quantized], None]

# The period of a scale that was computed outside any pass.
_NEXT_GATHER = object()
_NAN = 0xFF
_ROUNDED = (
    "this weight is gathered in FP8, so its exact values are not here to read or copy. Between passes, call "
    "reshard() on its FSDP module first; inside one, `skip` the layer. .dequantize() gives rounded values."
)


@dataclass(eq=False)
class Hold:
    """The micro-batches of one step, for all of which a shard's cast is kept."""

    is_ending: bool = False


class Root(Protocol):
    current_pass: Any

    def is_in_forward(self) -> bool: ...

    def measure_for(self, weight: "WeightState", like: Tensor) -> None: ...


class WeightState:
    """Only a weight under FSDP has a scale or a cast kept, as only there can every write be seen.

    The rule: they are valid during the period in which the scale was computed, and in backward, until the
    shard is written. A period is a hold, or else a forward pass, and begins on all ranks alike.
    """

    # From the first gather on. A weight that gathers in high precision has no place.
    sharded: fsdp.ShardedParameter
    unit: nn.Module
    root: Root | None = None
    place: Place | None = None

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.history = recipe, None if recipe.history is None else AmaxHistory(recipe)
        # All the ranks that hold a part or a copy.
        self.mesh: DeviceMesh | None = None
        self.probe: Probe | None = None
        self.hold: Hold | None = None
        self.scale: Tensor | None = None
        self.held: Tensor | None = None
        self.period_of_scale = self.write_before_scale = None
        # The shard's memory as state dicts hold it, where the marker cannot watch.
        self.aliases: weakref.WeakValueDictionary[int, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"aliases": None, "latest_alias": None, "hold": None}

    def note_layout(self, weight: Tensor | None) -> None:
        if isinstance(weight, DTensor):
            self.mesh = weight.device_mesh
            if self.history is not None:
                self.history.mesh = self.mesh
                self.history.is_split = tuple(not placement.is_replicate() for placement in weight.placements)

    def _may_be_read(self, gathered: Tensor, stores: bool) -> bool:
        """The model may compute with its rounded weight. To store it unseen by autograd is to copy it."""
        assert self.root is not None
        if not self.root.is_in_forward():
            return in_backward()
        trains = self.root.current_pass and self.root.current_pass.trains and not in_autograd_function()
        is_tracked = (
            torch.is_grad_enabled() and gathered.requires_grad == self.sharded.parameter.requires_grad
        )
        return not (stores and trains) or is_tracked

    @property
    def period(self) -> Any:
        return self.hold or (self.root and self.root.current_pass) or _NEXT_GATHER

    def set_hold(self, hold: Hold | None) -> None:
        self.hold, self.held = hold, None

    def alias(self, weight: Tensor) -> Tensor:
        self.aliases = self.aliases or weakref.WeakValueDictionary()
        # The latest counts until the next scale, even if its state dict is gone by then.
        self.latest_alias: Tensor | None = (alias := local_shard(weight).detach())
        self.aliases[id(alias)] = alias
        return alias

    def send(self, shard: Tensor) -> tuple[Tensor, Any]:
        """This rank's bytes, and what FSDP is to call with everyone's."""
        assert self.root is not None
        if self.scale is None or not (self.period_of_scale is self.period or in_backward()):
            self.root.measure_for(self, shard)
        if self.period_of_scale is _NEXT_GATHER:
            self.period_of_scale = None
        if self.write_before_scale == last_write(self.sharded.parameter):
            return self._cast(shard), partial(self._receive, self.scale)
        # A new scale takes a collective, which would hang if other ranks made no write. NaNs ask them.
        question = shard.new_full(self.sharded.padded_shard_shape, _NAN, dtype=torch.uint8)
        return question, self._gather_again

    def _cast(self, shard: Tensor) -> Tensor:
        if self.held is not None and not self.aliases:
            return self.held
        assert self.place is not None
        scale, tile = self.place.own_scales(self.scale)  # type: ignore[arg-type]
        source = rounded(as_matrix(shard), self.sharded.compute_dtype)
        if self.aliases:
            fits = ~(tile_amax(source, tile) / FP8_MAX[E4M3] > scale).any()
            assert_on_device(fits, "a weight was changed during a pass, through the .data of a state dict")
        cast = quantize(source, Target(E4M3, tile, scale, may_saturate=False))
        if self.probe is not None and not in_backward():
            self.probe("weight", source, cast)
        # gloo refuses FP8 dtypes.
        message = padded(cast.data.view(torch.uint8).view(shard.shape), self.sharded.padded_shard_shape[0])
        self.held = message if self.hold else None
        return message

    def _receive(self, scales: Any, gathered: Tensor, dtype: torch.dtype, out: Any) -> Tensor | None:
        assert self.place is not None
        used_on_this_stream(scales)
        scale, tile = self.place.gathered_scales(scales)
        if out is not None:
            # Through .data, as FSDP does with the bytes: backward must not take this for a new weight.
            local_shard(out).scale.data.copy_(scale)  # type: ignore[attr-defined]
            return None
        with bookkeeping(gathered):
            scale = scale.clone(memory_format=torch.contiguous_format)
        shape = self.sharded.gathered_shape
        guard = Guard(_ROUNDED, self._may_be_read)
        return Float8Tensor(
            gathered.view(-1)[: shape.numel()].view(shape).view(E4M3), scale, tile, dtype, guard
        )

    def _gather_again(self, gathered: Tensor, dtype: torch.dtype, out: Any) -> Tensor | None:
        if not (gathered == _NAN).all():
            raise RuntimeError(
                "a weight's shard was changed during a pass on only some ranks, which share its scale. "
                "Make the write on every rank, or between passes and outside accumulate_gradients."
            )
        measure([self], (), gathered)
        with bookkeeping(gathered):
            parts = [self._cast(local_shard(self.sharded.parameter).to(gathered.device))]
            if group := self.sharded.shard_group:
                own, parts = parts[0], [torch.empty_like(parts[0]) for _ in range(group.size())]
                dist.all_gather(parts, own, group)
        gathered.data.view(-1).copy_(torch.cat(parts, self.sharded.shard_dim).view(-1))
        if gathered.is_cuda:  # FSDP's own stream may read the new scale next.
            torch.cuda.current_stream(gathered.device).synchronize()
        return self._receive(self.scale, gathered, dtype, out)


def measure(weights: Sequence[WeightState], histories: Sequence[AmaxHistory], like: Tensor) -> None:
    """New scales for `weights`, which share a shard group, in one all-reduce. `histories` roll in it too."""
    group, alike = weights[0].sharded.shard_group, dict[Any, list[tuple[WeightState, Tensor]]]()
    for weight in weights:
        shard = local_shard(parameter := weight.sharded.parameter)
        weight.write_before_scale = last_write(parameter)  # type: ignore[assignment]
        kind = weight.place, weight.sharded.compute_dtype, shard.dtype, shard.device
        alike.setdefault(kind, []).append((weight, shard))
    with bookkeeping(like):
        amaxes = [
            place.amax([shard for _, shard in each], dtype, like.device)
            for (place, dtype, *_), each in alike.items()
        ]
        agreed = roll(histories, like.device, [(amax.flatten(), [group] if group else []) for amax in amaxes])
        for each, amax, flat in zip(alike.values(), amaxes, agreed, strict=True):
            for (weight, _), scale in zip(each, scale_for(flat, E4M3).view(amax.shape).unbind(), strict=True):
                weight.scale, weight.period_of_scale = scale, weight.period
                weight.held = weight.latest_alias = None
