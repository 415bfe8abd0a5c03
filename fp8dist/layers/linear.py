"""Float8Linear: an `nn.Linear` with the same parameters, whose three matrix products run in FP8."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._torch.internals import version_of
from ..recipe import Recipe, recipe_name, resolve_recipe
from ..scaling.history import AmaxHistory
from ..tensor import Float8Tensor
from ..weights.shard import is_marked, local_shard, mark, unmark
from . import functional
from .caster import Caster, Probe
from .products import Linear


class Float8Linear(nn.Linear):
    """Takes the arguments of `nn.Linear` and a recipe. The input may be a `Float8Tensor`."""

    # Class defaults, since `nn.Linear.__init__` assigns the weight before `_adopt` runs.
    history: AmaxHistory | None = None
    gathers_in_fp8 = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "rowwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(resolve_recipe(recipe))

    @classmethod
    def from_linear(cls, linear: nn.Linear, recipe: Recipe) -> "Float8Linear":
        """Converts in place, so parameters, hooks, mode and every reference to the layer stay as they are."""
        linear.__class__ = cls
        assert isinstance(linear, cls)
        linear._adopt(recipe)
        return linear

    def _adopt(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.history = None if recipe.history is None else AmaxHistory(recipe)
        self._note_mesh(self.weight)
        # Set by distributed.fsdp at the first gather.
        self.gather: Any = None
        # Set inside `accumulate_gradients` and `record_health`.
        self.held_weight: Float8Tensor | None = None
        self.holds_shard = False
        self.probe: Probe | None = None

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.stage())

    def stage(self) -> Linear:
        if not torch.compiler.is_compiling():
            self.drop_held_weight_if_stale()
        return Linear(self.weight, self.bias, self.held_weight, self.caster())

    def hold_weight(self, cast: Float8Tensor) -> None:
        self.held_weight, self._held_version = cast, (id(self.weight), version_of(self.weight))

    def drop_held_weight_if_stale(self) -> None:
        if self.held_weight is not None and self._held_version != (id(self.weight), version_of(self.weight)):
            self.held_weight = None

    def cast_input(self, input: Tensor) -> Tensor:
        """The input as this layer would cast it, for a forward pre-hook or to share between layers."""
        return functional.cast_input(input, self.caster()) if self.takes_fp8_operands else input

    def cast_gradient(self, output: Tensor) -> Tensor:
        """This layer's `output`, whose gradient will come back to it in FP8. For a forward hook."""
        return (
            functional.cast_gradient(output, self.bias, self.caster()) if self.takes_fp8_operands else output
        )

    @property
    def takes_fp8_operands(self) -> bool:
        """False if the recipe needs the input and the gradient in high precision as well."""
        return not self.recipe.high_precision_weight_grad

    def caster(self) -> Caster:
        # Evaluation uses the current amax: its data need not resemble the last training batch.
        if self.history is None or not self.training:
            return Caster(self.recipe, None, False, None, self.probe)
        history = self.history.handle if torch.compiler.is_compiling() else self.history
        return Caster(self.recipe, history, torch.is_grad_enabled(), None, self.probe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={recipe_name(self.recipe)}"

    def __setattr__(self, name: str, value: Any) -> None:
        # This is how `fully_shard` installs a shard, just before it looks for an all-gather extension.
        is_shard = name == "weight" and isinstance(value, DTensor) and isinstance(value, nn.Parameter)
        if is_shard and self.gathers_in_fp8 and not isinstance(local_shard(value), Float8Tensor):
            mark(value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight":
            self._note_mesh(param)

    def _note_mesh(self, weight: Tensor | None) -> None:
        if self.history is not None and not self.history.is_rolled_by_fsdp and isinstance(weight, DTensor):
            self.history.mesh = weight.device_mesh

    @property
    def mesh(self) -> DeviceMesh | None:
        """All the ranks that hold a part or a copy of this layer."""
        weight = self.weight if self.gather is None else self.gather.sharded.parameter
        return weight.device_mesh if isinstance(weight, DTensor) else None

    @property
    def compute_device(self) -> torch.device:
        """Where the layer runs, which under CPU offload is not where its shard lies."""
        mesh, device = self.mesh, self.weight.device
        if mesh is None or device.type in ("meta", mesh.device_type):
            return device
        return torch.device(mesh.device_type, torch.accelerator.current_device_index())

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        weight = state_dict.get(prefix + "weight")
        if isinstance(weight, Tensor) and weight.dtype == self.recipe.weight.dtype:
            raise ValueError(f"{prefix}weight holds a frozen layer's FP8 bytes: call freeze before loading")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and is_marked(destination.get(prefix + "weight")):
            unmark(destination[prefix + "weight"])
