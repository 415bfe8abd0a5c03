"""Casts a model's weights once, for inference, and calibrates its input scales."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ..cast.definition import scale_for
from ..layers.frozen import FrozenLinear, frozen_weight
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
        if layer.weight_state.mesh is not None:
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
            casts[keys[name]] = frozen_weight(layer, layer.weight)
        layer.__class__ = FrozenLinear
        assert isinstance(layer, FrozenLinear)
        layer.weight, layer.weight_state.history = casts[keys[name]], None
        if calibration is not None or not hasattr(layer, "input_scale_bits"):
            amax = torch.full((1, 1), min(amaxes.get(name, 0) * _HEADROOM, 3e38), device=layer.weight.device)
            layer.set_input_scale(
                scale_for(amax.float(), layer.recipe.input.dtype) if amaxes.get(name) else None
            )
    return model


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
