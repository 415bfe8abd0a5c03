"""Float8Linear: an `nn.Linear` with the same parameters, whose three matrix products run in FP8."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.dtensors import set_local_tensor
from .._torch.internals import in_autograd_function, is_inside_ddp
from ..recipe import Recipe, recipe_name, resolve_recipe
from ..weights.root import mark
from ..weights.shard import marker_of
from ..weights.state import WeightState
from . import functional
from .caster import Caster
from .passes import Linear


class Float8Linear(nn.Linear):
    """Takes the arguments of `nn.Linear` and a recipe. The input may be a `Float8Tensor`."""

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
        self.recipe, self.weight_state = recipe, WeightState(recipe)
        self.weight_state.note_layout(self.weight)
        self._link_history()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._link_history()

    def _link_history(self) -> None:
        if self.weight_state.history is not None:
            self.weight_state.history.layer = weakref.ref(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.stage())

    def stage(self) -> Linear:
        return Linear(self.weight, self.bias, self.caster())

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
        # DDP cuts a compiled graph just before a layer, and cannot pass a tensor subclass across.
        may_be_cut = torch.compiler.is_dynamo_compiling() and is_inside_ddp()
        return not (self.recipe.high_precision_weight_grad or may_be_cut)

    def caster(self) -> Caster:
        history, probe = self.weight_state.history, self.weight_state.probe
        # Evaluation uses the current amax: its data need not resemble the last training batch.
        if history is None or not self.training:
            return Caster(self.recipe, probe)
        use: Any = "training" if torch.is_grad_enabled() else "evaluating"
        use = use if self.weight.requires_grad else "frozen"
        if torch.compiler.is_compiling():
            return Caster(self.recipe, probe, None, history.handle, use)
        return Caster(
            self.recipe,
            probe,
            None,
            history,
            "replayed" if use == "evaluating" and in_autograd_function() else use,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={recipe_name(self.recipe)}"

    def __setattr__(self, name: str, value: Any) -> None:
        # This is how `fully_shard` installs a shard, just before it looks for an all-gather extension.
        if name == "weight" and isinstance(value, DTensor) and self.weight_state.root is None:
            mark(value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and isinstance(param, DTensor) and self.weight_state.root is None:
            self.weight_state.note_layout(param)

    @property
    def compute_device(self) -> torch.device:
        """Where the layer runs, which under CPU offload is not where its shard lies."""
        mesh, device = self.weight_state.mesh, self.weight.device
        if mesh is None or device.type in ("meta", mesh.device_type):
            return device
        return torch.device(mesh.device_type, torch.accelerator.current_device_index())

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        weight, was_marked = state_dict.get(prefix + "weight"), marker_of(self.weight) is not None
        if isinstance(weight, Tensor) and weight.dtype == self.recipe.weight.dtype:
            raise ValueError(f"{prefix}weight holds a frozen layer's FP8 bytes: call freeze before loading")
        super()._load_from_state_dict(state_dict, prefix, *args)
        if isinstance(self.weight, DTensor) and (was_marked or self.weight_state.place):
            mark(self.weight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and marker_of(self.weight) is not None:
            set_local_tensor(destination[prefix + "weight"], self.weight_state.alias(self.weight))
