"""A linear layer's three matrix products. Each takes FP8 operands whose columns are the summed axis."""

import torch
from torch import Tensor

from ..cast.operands import Quantized, Unscaled
from ..gemm.matmul import matmul, matmul_for_kernel


def output(
    input: Quantized,
    weight: Quantized,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accum: bool,
    for_kernel: bool,
) -> Tensor | Unscaled:
    """output [tokens, out] = input [tokens, in] @ weight [out, in].T + bias"""
    return (matmul_for_kernel if for_kernel else matmul)(input, weight, dtype, bias, fast_accum)


def input_gradient(
    grad: Quantized, flipped_weight: Quantized, dtype: torch.dtype, for_kernel: bool = False
) -> Tensor | Unscaled:
    """input's gradient [tokens, in] = grad [tokens, out] @ flipped_weight [in, out].T"""
    return (matmul_for_kernel if for_kernel else matmul)(grad, flipped_weight, dtype)


def weight_gradient(flipped_grad: Quantized, flipped_input: Quantized, dtype: torch.dtype) -> Tensor:
    """weight's gradient [out, in] = flipped_grad [out, tokens] @ flipped_input [in, tokens].T"""
    return matmul(flipped_grad, flipped_input, dtype)
