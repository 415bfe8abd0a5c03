"""RMSNorm, with the residual addition before it. It saves only its own input."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.dtensors import (
    from_local,
    local_parameter,
    partial_where_sharded,
    placed,
    summed,
    to_local,
    waited,
)
from ..cast import definition
from ..cast.hardware import uses_kernels
from ..cast.opaque import graph_node
from ..cast.operands import Matrix, Unscaled, shape_of, stored
from ..layers.caster import Caster
from .chain import Forward, Gradients, Kind, run_chain
from .producer import ProducerModule

# The widest rows that fit in one program's registers. Wider ones take the definition.
_LONGEST_ROW, _LONGEST_ROW_IN_BACKWARD = 16384, 8192


class RMSNorm(ProducerModule, nn.RMSNorm):
    """`nn.RMSNorm` over the last dimension. If `into` is a Float8Linear, returns that layer's FP8 input."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.normalized_shape) != 1:
            raise ValueError(f"RMSNorm normalises the last dimension only, got shape {self.normalized_shape}")

    def forward(self, x: Tensor, into: nn.Module | None = None) -> Tensor:
        return _rms_norm(self.stage(), x, None, self._caster(into, x), False)[0]

    def after_adding(self, x: Tensor, residual: Tensor | None, into: nn.Module | None) -> tuple[Tensor, ...]:
        """The norm of `x + residual`, and that sum."""
        return _rms_norm(self.stage(), x, residual, self._caster(into, x), True)

    def stage(self) -> "NormStage":
        # nn.RMSNorm's default is the epsilon of the dtype it computes in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        return NormStage(self.weight, eps, self.normalized_shape[0])


class NormStage(NamedTuple):
    weight: Tensor | None
    eps: float
    width: int

    @property
    def parameters(self) -> tuple[Tensor | None]:
        return (self.weight,)

    def forward(self, flow: Forward) -> "Normalized":
        if (width := shape_of(flow.value)[1]) != self.width:
            raise RuntimeError(f"expected {self.width} features, got {width}")
        if flow.residual is not None:
            flow.dtype = torch.promote_types(flow.dtype, stored(flow.residual).dtype)
        is_new = flow.residual is not None or isinstance(flow.value, Unscaled)
        norm = Normalized(flow.value, flow.residual, self.weight, self.eps, flow.dtype if is_new else None)
        if width > _LONGEST_ROW:
            flow.write(norm := norm.again(norm.byproducts()))
        else:
            norm = norm.again(flow.write(norm))
        flow.residual = norm.x
        # Only a layer of this chain is sure to run backward while FSDP has this weight gathered.
        flow.origin = norm if flow.reader_is_in_chain else None
        return norm


class Normalized(NamedTuple):
    """RMSNorm of `x + residual`. The by-products are that sum, if it has a dtype, and `inverse_rms`."""

    x: Matrix
    residual: Matrix | None
    weight: Tensor | None
    eps: float
    total_dtype: torch.dtype | None = None
    inverse_rms: Any = None

    @property
    def kind(self) -> Kind:
        return "norm"

    @property
    def shape(self) -> tuple[int, int]:
        return shape_of(self.x)

    def values(self) -> Tensor:
        norm = self.again(self.byproducts())
        normalized = definition.values(norm.x) * norm.inverse_rms
        return normalized if self.weight is None else normalized * self.weight.float()

    def byproducts(self) -> tuple[Tensor | None, ...]:
        if self.inverse_rms is not None:
            return ()
        x, total = definition.values(self.x), None
        if self.total_dtype is not None:
            x = x if self.residual is None else x + definition.values(self.residual)
            total = x.to(self.total_dtype)
            x = total.float()
        return total, torch.rsqrt(x.square().mean(1, keepdim=True) + self.eps)

    def again(self, byproducts: tuple[Tensor | None, ...]) -> "Normalized":
        if not byproducts:
            return self
        total, inverse_rms = byproducts
        return Normalized(self.x if total is None else total, None, self.weight, self.eps, None, inverse_rms)

    def loader(self) -> Any:
        from . import norm_kernel

        return norm_kernel.loader(self)

    def backward(self, gradients: Gradients) -> tuple[Tensor | None]:
        if uses_kernels(stored(self)) and self.shape[1] <= _LONGEST_ROW_IN_BACKWARD:
            from . import norm_kernel

            found = norm_kernel.gradients(self, gradients.value, gradients.residual, *gradients.targets)
            gradients.residual, grad_weight, gradients.value = found
        else:
            gradients.value, grad_weight = self._gradients(
                definition.values(gradients.value), gradients.residual
            )
            gradients.residual = gradients.value
        return (grad_weight,)

    def _gradients(self, grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor, Tensor | None]:
        unit = definition.values(self.x) * self.inverse_rms
        grad_unit = grad if self.weight is None else grad * self.weight.float()
        grad_x = (grad_unit - unit * (grad_unit * unit).mean(1, keepdim=True)) * self.inverse_rms
        if residual_grad is not None:
            grad_x = grad_x + residual_grad
        return grad_x.to(stored(self).dtype), None if self.weight is None else (grad * unit).sum(0)


@graph_node
def _rms_norm(
    stage: NormStage, x: Tensor, residual: Tensor | None, reader: Caster | None, gives_residual: bool
) -> tuple[Tensor, ...]:
    weight = stage.weight
    if not isinstance(x, DTensor):
        if isinstance(weight, DTensor):
            raise TypeError("RMSNorm has a DTensor weight but got a plain tensor")
        return run_chain(
            [stage], waited(x), residual if residual is None else waited(residual), reader, gives_residual
        )
    if weight is not None and not isinstance(weight, DTensor):
        raise TypeError("RMSNorm got a DTensor but has a plain weight: give it the SequenceParallel plan")
    x = summed(x, whole_rows=True)
    if weight is not None:
        stage = stage._replace(weight=local_parameter(weight, partial_where_sharded(x.placements)))
    if isinstance(residual, DTensor):
        residual = to_local(placed(residual, x.placements))
    results = run_chain([stage], to_local(x), residual, reader, gives_residual)
    return tuple(from_local(result, x.device_mesh, x.placements, x.shape) for result in results)
