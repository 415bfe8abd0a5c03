"""Layers whose weights are cast once and held at one byte each."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..cast.definition import FP8_MAX, scale_for
from ..cast.operands import grid_shape
from ..layers.caster import Caster
from ..layers.linear import Float8Linear
from ..recipe import E4M3
from ..tensor import Float8Tensor, to_float8
from .conversion import float8_layers
from .health import record_health

Model = TypeVar("Model", bound=nn.Module)

# A static scale leaves room for inputs this many times larger than any seen in calibration.
_HEADROOM = 4.0


def freeze(model: Model, calibration: Iterable[Any] | None = None) -> Model:
    """Replaces each converted layer's weight by its FP8 cast, in place.

    With `calibration`, each layer's input gets one static scale that covers those batches. A batch is a
    tensor, a tuple of arguments or a mapping of keyword arguments.
    """
    layers = float8_layers(model)
    if not layers:
        raise ValueError("the model has no Float8Linear: call convert before freeze")
    for name, layer in layers.items():
        if layer.mesh is not None:
            raise NotImplementedError(
                f"{name!r} is sharded. Freeze an unsharded copy; or, to train adapters over it, call "
                "requires_grad_(False) on the converted weights, which still gather in FP8."
            )
    amaxes = {} if calibration is None else _input_amaxes(model, calibration)
    # Weights are looked up by id, so that each is freed as soon as its last layer lets go of it.
    keys = {name: (id(layer.weight), layer.recipe.weight) for name, layer in layers.items()}
    casts: dict[Any, nn.Parameter] = {}
    for name, layer in layers.items():
        if keys[name] not in casts:
            casts[keys[name]] = _frozen(layer, layer.weight)
        layer.__class__ = FrozenLinear
        assert isinstance(layer, FrozenLinear)
        layer.weight, layer.history = casts[keys[name]], None
        if calibration is not None or not hasattr(layer, "input_scale_bits"):
            amax = torch.full((1, 1), min(amaxes.get(name, 0) * _HEADROOM, 3e38), device=layer.weight.device)
            layer.set_input_scale(
                scale_for(amax.float(), layer.recipe.input.dtype) if amaxes.get(name) else None
            )
    return model


class FrozenLinear(Float8Linear):
    """Its state dict has `weight` in FP8, `weight_scale` and, once calibrated, `input_scale`."""

    # As integers, which `model.to(dtype)` does not round.
    input_scale_bits: Tensor | None

    @property
    def input_scale(self) -> Tensor | None:
        return None if self.input_scale_bits is None else self.input_scale_bits.view(torch.float32)

    def set_input_scale(self, scale: Tensor | None) -> None:
        bits = None if scale is None else scale.view(torch.int32)
        self.register_buffer("input_scale_bits", bits, persistent=False)

    def caster(self) -> Caster:
        return Caster(self.recipe, None, False, self.input_scale, self.probe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, input_scale={'dynamic' if self.input_scale is None else 'static'}"

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, DTensor):
            raise NotImplementedError("a frozen layer cannot be sharded: shard the converted model instead")
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, Float8Tensor):
            destination[prefix + "weight"] = self.weight.fp8.detach()
            destination[prefix + "weight_scale"] = self.weight.scale.detach()
        if self.input_scale is not None:
            destination[prefix + "input_scale"] = self.input_scale

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, errors = args
        rest = dict(state_dict)
        data, scale, input_scale = (
            rest.pop(prefix + k, None) for k in ("weight", "weight_scale", "input_scale")
        )
        nn.Linear._load_from_state_dict(self, rest, prefix, *args)
        if data is None:
            return
        if prefix + "weight" in missing_keys:
            missing_keys.remove(prefix + "weight")
        cast, shape = self.recipe.weight, tuple(self.weight.shape)
        is_fp8 = data.dtype == cast.dtype
        expected = shape, grid_shape(shape, cast.tile) if is_fp8 else None
        found = tuple(data.shape), None if scale is None else tuple(scale.shape)
        if found != expected:
            errors.append(
                f"{prefix}weight and its scale should have shapes {expected} in this recipe, got {found}"
            )
            return
        device = data.device if self.weight.is_meta else self.weight.device
        if is_fp8:
            scale = scale.to(device, torch.float32, copy=True)
            weight: Tensor = Float8Tensor(data.to(device, copy=True), scale, cast.tile, self.weight.dtype)
        else:
            weight = data.to(device, self.weight.dtype)
        self.weight = _frozen(self, weight)
        if input_scale is not None:
            # The kernels take only powers of two, which a file from elsewhere may not hold.
            input_scale = scale_for(input_scale.to(device, torch.float32).view(1, 1) * FP8_MAX[E4M3], E4M3)
        self.set_input_scale(input_scale)


def _frozen(layer: Float8Linear, weight: Tensor) -> nn.Parameter:
    with torch.inference_mode(False), torch.no_grad():
        cast = (
            weight
            if isinstance(weight, Float8Tensor)
            else to_float8(weight.contiguous(), layer.recipe.weight)
        )
        return nn.Parameter(cast, requires_grad=False)


def _input_amaxes(model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with record_health(model) as health, torch.no_grad():
            for batch in batches:
                if isinstance(batch, Mapping):
                    model(**batch)
                else:
                    model(*batch) if isinstance(batch, tuple | list) else model(batch)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    amaxes = {name: casts["input"]["amax"] for name, casts in health.summary().items() if "input" in casts}
    if not amaxes:
        raise ValueError("calibration reached no converted layer: it needs at least one batch")
    for name, amax in amaxes.items():
        if not math.isfinite(amax):
            raise ValueError(f"a calibration batch gave {name!r} an input that is not finite")
    return amaxes
