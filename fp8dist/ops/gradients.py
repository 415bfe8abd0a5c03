"""The producers' backward passes: the definitions, and the choice of a kernel in their place."""

import torch
from torch import Tensor

from .. import reference
from ..hardware import uses_kernels
from ..operands import Normalized, Quantized
from ..recipe import ROW_BLOCK
from ..torch_internals import is_being_traced


def rms_norm_gradients(norm: Normalized, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of the input and of the weight."""
    if uses_kernels(grad):
        from ..kernels import producers

        if grad.shape[1] <= producers.LONGEST_ROW:
            return producers.rms_norm_gradients(norm, grad)
    x, grad = norm.data.float(), grad.float()
    inverse_rms = torch.rsqrt(x.square().mean(1, keepdim=True) + norm.eps)
    unit = x * inverse_rms
    grad_unit = grad if norm.weight is None else grad * norm.weight.float()
    grad_x = (grad_unit - unit * (grad_unit * unit).mean(1, keepdim=True)) * inverse_rms
    return grad_x.to(norm.data.dtype), None if norm.weight is None else (grad * unit).sum(0)


def swiglu_gradient(pairs: Tensor | Quantized, grad: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(pairs, Quantized) and is_being_traced(grad):
        return _swiglu_gradient_from_fp8(pairs.data, pairs.scale, grad, dtype)
    if uses_kernels(grad):
        from ..kernels import producers

        return producers.swiglu_gradient(pairs, grad, dtype)
    values, grad = reference.values(pairs), grad.float()
    gate, up = values[:, 0::2].contiguous(), values[:, 1::2]
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    grad_gate = grad * up * (sigmoid + silu * (1 - sigmoid))
    return torch.stack([grad_gate, grad * silu], 2).flatten(1).to(dtype)


# Inductor keeps the FP8 bytes only for a reader that it cannot fuse. Otherwise it keeps the
# high-precision input, and repeats the cast in backward.
@torch.library.custom_op("fp8dist::swiglu_gradient_from_fp8", mutates_args=())
def _swiglu_gradient_from_fp8(data: Tensor, scale: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    return swiglu_gradient(Quantized(data, scale, ROW_BLOCK), grad, dtype).contiguous()


_swiglu_gradient_from_fp8.register_fake(
    lambda data, scale, grad, dtype: data.new_empty(data.shape, dtype=dtype)
)
