"""A model of `torch._scaled_mm` on an H100. On a CPU, PyTorch's own accepts much that CUDA refuses."""

import math

import torch
from torch import Tensor


def _require(condition: bool, rule: str, *tensors: Tensor) -> None:
    if not condition:
        found = "; ".join(f"{t.dtype} of shape {tuple(t.shape)}, strides {t.stride()}" for t in tensors)
        raise RuntimeError(f"CUDA's _scaled_mm needs {rule}, and got {found}")


def _has(scale: Tensor, shape: tuple[int, int], stride: tuple[int, int]) -> bool:
    return scale.shape == shape and all(
        have == want or size == 1 for size, have, want in zip(shape, scale.stride(), stride, strict=True)
    )


def scaling_of(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> str:
    """Which kind of product CUDA takes this for. It has only the scales' shapes and strides to go by."""
    m, n = a.shape[0], b.shape[1]
    if a_scale.numel() == b_scale.numel() == 1:
        return "tensorwise"
    return "rowwise" if _has(a_scale, (m, 1), (1, 1)) and _has(b_scale, (1, n), (n, 1)) else "blockwise"


def hopper_scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype,
    use_fast_accum: bool = False,
) -> Tensor:
    """The product in float64, with the checks of the CUDA source that meta tensors lack."""
    (m, k), n = a.shape, b.shape[1]
    _require((a.stride(), b.stride()) == ((k, 1), (1, k)), "a row-major and a column-major operand", a, b)
    _require(k % 16 == n % 16 == 0, "K and N to be multiples of 16", a, b)
    _require(a.itemsize == 1 and b.dtype == torch.float8_e4m3fn, "FP8 operands, the second in e4m3", a, b)
    for tensor in (a, b, a_scale, b_scale):
        _require(tensor.data_ptr() % 16 == 0, "addresses that are multiples of 16", tensor)
    _require(a_scale.dtype == b_scale.dtype == torch.float32, "fp32 scales", a_scale, b_scale)
    if bias is not None:
        fits = bias.dtype == out_dtype != torch.float32 and bias.shape == (n,)
        _require(fits, f"a 16-bit bias of length {n}, in the result's {out_dtype}", bias)

    if scaling_of(a, b, a_scale, b_scale) == "blockwise":
        blocks = math.ceil(k / 128)
        b_has_rows = _has(b_scale, (blocks, n), (n, 1))
        b_has_squares = _has(b_scale, (blocks, math.ceil(n / 128)), (1, blocks)) and blocks % 4 == 0
        fits = _has(a_scale, (m, blocks), (1, m)) and (b_has_rows or b_has_squares)
        _require(fits, "tensorwise, rowwise or blockwise scales", a, b, a_scale, b_scale)
        _require(m % 4 == 0 and not use_fast_accum, "blockwise M a multiple of 4, and exact sums", a)
        if not b_has_rows:
            b_scale = b_scale.repeat_interleave(128, 1)[:, :n]
        a_scale, b_scale = a_scale.repeat_interleave(128, 1)[:, :k], b_scale.repeat_interleave(128, 0)[:k]
    product = (a.double() * a_scale) @ (b.double() * b_scale)
    return (product if bias is None else product + bias).to(out_dtype)
