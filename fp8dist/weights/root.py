"""Ties weights to their FSDP root: which gather in FP8, when a pass begins, and whose scales go together.

A module offers a parameter NAME for the FP8 gather by having a `WeightState` called NAME_state, and by
passing what FSDP assigns to `mark`.
"""

import inspect
import itertools
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch import fsdp
from .._torch.dtensors import local_tensor
from .._torch.internals import in_backward, tree_leaves
from ..gemm.layout import padded
from ..scaling.history import Cohort
from ..tensor import Float8Tensor
from .scales import Place
from .shard import WeightShard, marker_of, set_marker
from .state import WeightState, measure


def mark(weight: DTensor, name: str = "weight") -> None:
    if isinstance(weight, nn.Parameter) and not isinstance(local_tensor(weight), WeightShard | Float8Tensor):
        if (sharded := fsdp.being_sharded()) and _suits_all_owners(sharded):
            _check_resharding(sharded)
        set_marker(weight, partial(_send, name))


def _send(name: str, module: nn.Module, shard: Tensor) -> tuple[Tensor, Any]:
    state = getattr(module, f"{name}_state", None)
    if state is None or state.root is None or (state.root.is_provisional and fsdp.has_run(state.unit)):
        unit = fsdp.unit_of(module)
        assert unit is not None
        own = next(
            p
            for p in fsdp.sharded_parameters(unit)
            if p.owners[0][0] is module and marker_of(p.parameter) is not None
        )
        Root(unit)
        if state is None or state.place is None:
            return padded(shard.to(own.compute_dtype), own.padded_shard_shape[0]), None
    return state.send(shard)


class _Pass(NamedTuple):
    outermost: nn.Module
    trains: bool


class Root:
    """Made at the first gather. One by hand, before the root has run, knows only its own unit."""

    def __init__(self, unit: nn.Module) -> None:
        self.units, self.is_provisional = fsdp.units_under_same_root(unit), not fsdp.has_run(unit)
        self.current_pass: _Pass | None = None
        self.of_module: dict[nn.Module, list[WeightState]] = defaultdict(list)
        self.of_unit: dict[nn.Module, list[WeightState]] = defaultdict(list)
        self.inside: dict[nn.Module, dict[WeightState, None]] = {}
        self.cohorts: dict[Any, Cohort] = {}
        # After an error, or a call of part of a unit, FSDP believes that its forward pass still runs.
        self.fsdp_is_stuck = False
        self._adopt_weights()
        self.sharing = [c for c in self.cohorts.values() if any(c.groups(each, False) for each in c.members)]
        # Histories in units with no FP8 gather, which would never roll if all units were measured apart.
        self.strays = [w for own in self.of_unit.values() if not any(w.place for w in own) for w in own]
        if not self.is_provisional:
            self._follow_passes()

    def is_in_forward(self) -> bool:
        return bool(self.current_pass) or (fsdp.forward_is_running(self.units[0]) and not self.fsdp_is_stuck)

    def measure_for(self, weight: WeightState, like: Tensor) -> None:
        """Measures with `weight` all that its period may gather, so that the work is linear in the layers."""
        outermost = self.units[0] if weight.hold else self.current_pass and self.current_pass.outermost
        if outermost is not None and outermost not in self.inside:
            self.inside[outermost] = {w: None for m in outermost.modules() for w in self.of_module.get(m, ())}
        scope: Any = self.inside.get(outermost, ())  # type: ignore[arg-type]
        if weight not in scope or in_backward():
            scope = dict.fromkeys([*self.of_unit[weight.unit], *self.strays])
        group = weight.sharded.shard_group
        scope = [each for each in scope if each.sharded.shard_group is group]
        histories = [] if in_backward() else [each.history for each in scope if each.history]
        measure([each for each in scope if each.place], histories, like)

    def _adopt_weights(self) -> None:
        # One fully_shard call can take several modules, and a tie made after it gives one shard two places.
        units = {sharded: unit for unit in self.units for sharded in fsdp.sharded_parameters(unit)}
        for sharded in units:
            if not _suits_all_owners(sharded) and marker_of(sharded.parameter) is not None:
                set_marker(sharded.parameter, None)
        for sharded, unit in units.items():
            for index, (owner, name) in enumerate(sharded.owners):
                if (state := getattr(owner, f"{name}_state", None)) is None:
                    continue
                state.sharded, state.unit, state.root, state.place = sharded, unit, self, None
                state.note_layout(sharded.parameter)
                self.of_module[owner].append(state)
                self.of_unit[unit].append(state)
                groups = sharded.shard_group, sharded.replica_group
                cohort = self.cohorts.setdefault(groups, Cohort(partial(_sums_gradients, state)))
                if index == 0 and marker_of(sharded.parameter) is not None:
                    _check_resharding(sharded)
                    state.place, cohort.is_rolled_by_fsdp = Place.of(sharded, state.recipe.weight.tile), True
                if state.history is not None:
                    state.history.join(cohort)

    def _follow_passes(self) -> None:
        root = self.units[0]

        @torch.compiler.disable
        def begin(unit: nn.Module, *_: Any) -> None:
            if unit is root or not self.is_in_forward():
                self.current_pass = _Pass(unit, torch.is_grad_enabled())
            if torch.is_inference_mode_enabled():
                if not any(sharded.has_gather_buffers for sharded in fsdp.sharded_parameters(unit)):
                    self.begun_in_inference.append(unit)
            elif self.begun_in_inference:
                self._renew_buffers()

        @torch.compiler.disable
        def end(unit: nn.Module, _: Any, output: Any) -> None:
            if self.current_pass and self.current_pass.outermost is unit:
                self.current_pass, self.fsdp_is_stuck = None, fsdp.forward_is_running(unit)
                # Every replica's backward pass comes through here, whichever layers it then visits.
                for cohort, tensor in itertools.product(
                    self.sharing, tree_leaves(output) if self.sharing and not in_backward() else ()
                ):
                    if isinstance(tensor, Tensor) and tensor.requires_grad:
                        tensor.register_hook(partial(cohort.share_after_backward, fsdp.device_of(unit)))

        for unit in self.units:
            # Outside FSDP's own hooks, on both sides.
            unit.register_forward_pre_hook(begin, prepend=True)
            unit.register_forward_hook(end, always_call=True)
        self.begun_in_inference = list(self.units) if torch.is_inference_mode_enabled() else []
        # This pass began before the hooks. It may be a `register_fsdp_forward_method`, which calls none.
        may_bypass_hooks = any(
            inspect.ismethod(value) and name != "forward" for name, value in vars(root).items()
        )
        if fsdp.forward_is_running(root) and not may_bypass_hooks:
            self.current_pass = _Pass(root, torch.is_grad_enabled())

    def _renew_buffers(self) -> None:
        """FSDP keeps the buffers of its first gather, and those made in inference mode cannot train."""
        waiting, self.begun_in_inference = self.begun_in_inference, []
        for unit in waiting:
            if fsdp.is_in_forward(unit):
                self.begun_in_inference.append(unit)
                continue
            unit.reshard()  # type: ignore[operator]
            for sharded in fsdp.sharded_parameters(unit):
                sharded.forget_gather_buffers()


def _suits_all_owners(sharded: fsdp.ShardedParameter) -> bool:
    """False if it is tied to an embedding, or to a layer that casts it differently: all get true values."""
    states = [getattr(owner, f"{name}_state", None) for owner, name in sharded.owners]
    return all(states) and len({state.recipe.weight for state in states if state}) == 1


def _check_resharding(sharded: fsdp.ShardedParameter) -> None:
    if sharded.reshards_to_fewer_ranks:
        raise NotImplementedError(
            "FSDP cannot gather in FP8 with an integer reshard_after_forward. "
            "Pass True or False, or use HSDP to keep gathers within a node."
        )


def _sums_gradients(weight: WeightState) -> bool:
    return weight.sharded.sums_replicas and (weight.hold is None or weight.hold.is_ending)
