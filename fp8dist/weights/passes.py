"""The FP8 all-gather: scales for all weights in one all-reduce, then one byte a weight through FSDP.

Scales are never carried from one forward pass to the next, so no write to the weights needs to be
seen. The first gather of a pass computes them all; a gather uses its own up, and the end of the pass
discards the rest. Backward gathers reuse the forward's. Every rank decides this alike, from the order
of calls alone.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.internals import (
    ShardedParameter,
    fsdp_forward_is_running,
    fsdp_has_run,
    fsdp_unit_of,
    fsdp_units_under_same_root,
    sharded_parameters,
)
from ..layers.linear import Float8Linear
from .scales import ScaleBatch, WeightGather, padded
from .shard import is_marked, unmark

# Turns the gathered buffer into the weight, given the compute dtype and any earlier weight to update.
Unpack = Callable[[Tensor, torch.dtype, Tensor | None], Tensor | None]


def bytes_to_gather(module: nn.Module, shard: Tensor) -> tuple[tuple[Tensor], Unpack | None]:
    """What this rank sends for the weight of `module`, padded as FSDP wants it."""
    if not isinstance(module, Float8Linear) or module.gather is None or module.gather.is_provisional:
        unit = fsdp_unit_of(module)
        assert unit is not None
        own = next(p for p in sharded_parameters(unit) if module is p.owners[0] and is_marked(p.parameter))
        _plan_gathers(unit)
        if not is_marked(own.parameter):
            return (padded(shard.to(own.compute_dtype), own.padded_shard_shape),), None
    gather: WeightGather = module.gather  # type: ignore[assignment]
    data, scale = gather.cast(shard)
    return (data,), partial(gather.unpack, scale)


def _plan_gathers(unit: nn.Module) -> None:
    units = fsdp_units_under_same_root(unit)
    batches: dict[Any, ScaleBatch] = {}
    # One fully_shard call can take several modules, which then share their parameters' list.
    for sharded, member in {p: each for each in units for p in sharded_parameters(each)}.items():
        uses = zip(sharded.owners, sharded.names_in_owners, strict=True)
        layers = [owner for owner, name in uses if isinstance(owner, Float8Linear) and name == "weight"]
        if layers:
            batch = batches.setdefault(sharded.shard_group, ScaleBatch(sharded.shard_group))
            _plan_gather(sharded, layers, member, batch)
    for batch in batches.values():
        for history in batch.histories:
            history.is_rolled_by_fsdp = bool(batch.gathers)
    if fsdp_has_run(unit):
        _follow_passes(units, list(batches.values()))
        if torch.is_inference_mode_enabled():
            _renew_buffers_after_inference(units)


def _follow_passes(units: list[nn.Module], batches: list[ScaleBatch]) -> None:
    @torch.compiler.disable
    def mark_pass(is_in_pass: bool, unit: nn.Module, *_: Any) -> None:
        if unit is units[0] or not fsdp_forward_is_running(unit):
            for batch in batches:
                batch.set_in_pass(is_in_pass)

    for unit in units:
        # Outside FSDP's own hooks, on both sides.
        unit.register_forward_pre_hook(partial(mark_pass, True), prepend=True)
        unit.register_forward_hook(partial(mark_pass, False), always_call=True)
    # This pass began before the hooks. It may be a `register_fsdp_forward_method`, which calls none.
    may_bypass_hooks = any(
        inspect.ismethod(value) and name != "forward" for unit in units for name, value in vars(unit).items()
    )
    for batch in batches:
        batch.set_in_pass(fsdp_forward_is_running(units[0]) and not may_bypass_hooks)


def _renew_buffers_after_inference(units: list[nn.Module]) -> None:
    """FSDP keeps the buffers of its first gather, and those made in inference mode cannot train."""

    @torch.compiler.disable
    def renew(*_: Any) -> None:
        if not torch.is_inference_mode_enabled():
            hook.remove()
            for unit in units:
                unit.reshard()  # type: ignore[operator]
                for sharded in sharded_parameters(unit):
                    sharded.forget_gather_buffers()

    hook = units[0].register_forward_pre_hook(renew, prepend=True)


def _plan_gather(
    sharded: ShardedParameter, layers: list[Float8Linear], unit: nn.Module, batch: ScaleBatch
) -> None:
    batch.histories += [layer.history for layer in layers if layer.history is not None]
    if len(layers) < len(sharded.owners) or len({layer.recipe.weight for layer in layers}) > 1:
        # Tied to an embedding, or to a layer that casts it differently: all of them get the true values.
        for layer in layers:
            layer.gathers_in_fp8 = False
        unmark(sharded.parameter)
        return
    if sharded.reshards_to_fewer_ranks:
        raise NotImplementedError(
            f"{sharded.name}: FSDP cannot gather in FP8 with an integer reshard_after_forward. "
            "Pass True or False, or use HSDP to keep gathers within a node."
        )
    earlier = layers[0].gather
    gather = WeightGather(layers[0], sharded, unit, batch)
    # A unit that was unsharded by hand before the first pass still needs its scale for backward.
    gather.scale = earlier and earlier.scale
    batch.gathers.append(gather)
    for layer in layers:
        layer.gather = gather
