"""RMSNorm and SwiGLU that write the next layer's FP8 input directly, and save only their own input."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Shard

from ..caster import Caster
from ..dtensors import from_local, local_parameter, map_local, partial_where_sharded, summed, to_local, waited
from ..functional import compute_dtype
from ..linear import Float8Linear
from ..operands import Gated, Normalized, Source, Target, as_matrix
from ..quantize import materialize, quantize
from ..recipe import E4M3, ROW_BLOCK
from ..tensor import Float8Tensor, plain
from ..torch_internals import with_shape
from .gradients import rms_norm_gradients, swiglu_gradient


class Producer(nn.Module):
    """A module whose output goes straight into one linear layer."""

    # In a tuple, so that the layer does not become a child of this module.
    _next_layer: tuple[nn.Module, ...] = ()

    def write_for(self, layer: nn.Module) -> None:
        """Makes `layer` the default for `into`. `convert` does this inside an `nn.Sequential`."""
        self._next_layer = (layer,)

    def _caster(self, into: nn.Module | None) -> Caster | None:
        if into is None and self._next_layer:
            into = self._next_layer[0]
        return into.caster() if isinstance(into, Float8Linear) and into.takes_fp8_operands else None


class RMSNorm(Producer, nn.RMSNorm):
    """`nn.RMSNorm` over the last dimension. If `into` is a Float8Linear, returns that layer's FP8 input."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.normalized_shape) != 1:
            raise ValueError(f"RMSNorm normalises the last dimension only, got shape {self.normalized_shape}")

    def forward(self, x: Tensor, into: nn.Module | None = None) -> Tensor:
        if x.shape[-1] != self.normalized_shape[0]:
            raise RuntimeError(f"expected {self.normalized_shape[0]} features, got shape {tuple(x.shape)}")
        # nn.RMSNorm's default is the epsilon of the dtype it computes in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        return _rms_norm(x, self.weight, eps, self._caster(into))


class SwiGLU(Producer):
    """`silu(gate) * up`. If `into` is a Float8Linear, returns that layer's FP8 input.

    The input's columns alternate, gate first, so that each tensor-parallel shard holds whole pairs.
    `save_fp8` keeps only the input for backward, at one byte an element; the next layer recomputes its own
    input from that. It rounds the gradients, and leaves the output as it is.
    """

    def __init__(self, save_fp8: bool = False) -> None:
        super().__init__()
        self.save_fp8 = save_fp8

    def forward(self, x: Tensor, into: nn.Module | None = None) -> Tensor:
        return _swiglu(x, self._caster(into), self.save_fp8)

    def extra_repr(self) -> str:
        return f"save_fp8={self.save_fp8}"


@torch.compiler.allow_in_graph
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, caster: Caster | None) -> Tensor:
    if isinstance(x, DTensor):
        x = summed(x, whole_rows=True)
        if weight is not None and not isinstance(weight, DTensor):
            raise TypeError("RMSNorm got a DTensor but has a plain weight: give it the SequenceParallel plan")
        weight = weight if weight is None else local_parameter(weight, partial_where_sharded(x.placements))
    elif isinstance(weight, DTensor):
        raise TypeError("RMSNorm has a DTensor weight but got a plain tensor")
    return map_local(x, lambda local: _RMSNorm.apply(local, weight, eps, caster, compute_dtype(local)))


@torch.compiler.allow_in_graph
def _swiglu(x: Tensor, caster: Caster | None, save_fp8: bool) -> Tensor:
    width = x.shape[-1]
    if isinstance(x, DTensor):
        x = summed(x)
        for mesh_dim, placement in enumerate(x.placements):
            if placement == Shard(x.dim() - 1):
                width = -(-width // x.device_mesh.size(mesh_dim))
    if x.shape[-1] % 2 or width % 2:
        raise ValueError(f"SwiGLU needs whole gate and up pairs on each rank, got {width} columns")
    local = to_local(x) if isinstance(x, DTensor) else waited(x)
    output = _SwiGLU.apply(
        local, caster, compute_dtype(local), save_fp8 and local.requires_grad and torch.is_grad_enabled()
    )
    if isinstance(x, DTensor):
        return from_local(output, x.device_mesh, x.placements, (*x.shape[:-1], x.shape[-1] // 2))
    return output


def _produce(source: Source, like: Tensor, width: int, caster: Caster | None, dtype: torch.dtype) -> Tensor:
    shape = (*like.shape[:-1], width)
    if caster is None:
        return with_shape(materialize(source, like.dtype), shape)
    return Float8Tensor.from_matrix(caster.input(source), shape, dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, caster: Caster | None, dtype: torch.dtype
    ) -> Tensor:
        x, ctx.eps = plain(x), eps
        ctx.save_for_backward(x, weight)
        return _produce(Normalized(as_matrix(x), weight, eps), x, x.shape[-1], caster, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = rms_norm_gradients(
            Normalized(as_matrix(x), weight, ctx.eps), as_matrix(plain(grad))
        )
        return with_shape(grad_x, x.shape), grad_weight, None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, caster: Caster | None, dtype: torch.dtype, save_fp8: bool) -> Tensor:
        x, ctx.shape, ctx.dtype = plain(x), x.shape, x.dtype
        gated = Gated(as_matrix(x))
        output = _produce(gated, x, x.shape[-1] // 2, caster, dtype)
        if save_fp8:
            gated = Gated(*quantize(gated.data, Target(E4M3, ROW_BLOCK))[:2])
            if isinstance(output, Float8Tensor):
                output.origin = gated
        ctx.save_for_backward(*gated)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = Gated(*ctx.saved_tensors).pairs
        return (
            with_shape(swiglu_gradient(pairs, as_matrix(plain(grad)), ctx.dtype), ctx.shape),
            None,
            None,
            None,
        )
