"""What a device can do, and why not."""

import functools
import importlib.util
import warnings

import torch
from torch import Tensor

from .torch_internals import is_being_traced


@functools.cache
def why_emulated(device: torch.device, blockwise: bool = False) -> str | None:
    """None if `device` multiplies FP8 matrices itself. Meta and fake CUDA tensors stand for an H100."""
    if device.type not in ("cuda", "meta"):
        return f"{device.type} has no FP8 matrix units"
    if device.type == "meta" or not torch.cuda.is_available():
        return None
    name = torch.cuda.get_device_name(device)
    if torch.version.cuda is None or torch.cuda.get_device_capability(device) < (8, 9):
        return f"{name} is not an NVIDIA GPU of compute capability 8.9 or later"
    if blockwise and not has_hopper_cublas(device):
        return f"blockwise scales need compute capability 9.0 and CUDA 12.9; this is {name}"
    return None


@functools.cache
def has_hopper_cublas(device: torch.device) -> bool:
    """Whether cuBLASLt takes rowwise and blockwise scales here."""
    if device.type == "meta" or not torch.cuda.is_available():
        return True
    cuda = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    return torch.cuda.get_device_capability(device)[0] == 9 and cuda >= (12, 9)


def multiplies_fp8(device: torch.device, blockwise: bool) -> bool:
    reason = why_emulated(device, blockwise)
    if reason is not None and device.type != "cpu":
        _warn_once(reason)
    return reason is None


def uses_kernels(tensor: Tensor) -> bool:
    """Whether work on `tensor` goes to the Triton kernels. A compiler gets plain operations instead."""
    return _runs_triton(tensor.device) and not is_being_traced(tensor)


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    return why_emulated(device) is None and importlib.util.find_spec("triton") is not None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"fp8dist emulates FP8 matrix products, which is slower than not using FP8: {reason}", stacklevel=2
    )
