"""A layer whose weight is cast once and held at one byte an element."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..cast.definition import FP8_MAX, scale_for
from ..cast.operands import grid_shape
from ..recipe import E4M3
from ..tensor import Float8Tensor, to_float8
from .caster import Caster
from .linear import Float8Linear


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
        return Caster(self.recipe, self.weight_state.probe, self.input_scale)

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
        self.weight = frozen_weight(self, weight)
        if input_scale is not None:
            # The kernels take only powers of two, which a file from elsewhere may not hold.
            input_scale = scale_for(input_scale.to(device, torch.float32).view(1, 1) * FP8_MAX[E4M3], E4M3)
        self.set_input_scale(input_scale)


def frozen_weight(layer: Float8Linear, weight: Tensor) -> nn.Parameter:
    with torch.inference_mode(False), torch.no_grad():
        cast = (
            weight
            if isinstance(weight, Float8Tensor)
            else to_float8(weight.contiguous(), layer.recipe.weight)
        )
        return nn.Parameter(cast, requires_grad=False)
