"""What a device can do, and why not."""

import functools
import importlib.util
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch
from torch import Tensor, nn

from .._torch.internals import has_no_data
from .opaque import is_left_to_compiler

# By FP8 units: Hopper's with cuBLAS 12.9, which takes row and block scales; any others; none.
Architecture = Literal["hopper", "other", "none"]

_stand_ins = {"meta"}


class NoCompiler(RuntimeError):
    """Triton needs a C compiler and Python.h at its first launch."""


@contextmanager
def as_on_h100() -> Iterator[None]:
    """For dry runs: fake CPU tensors take the CUDA path, as meta tensors always do."""
    try:
        _set_stand_ins({"meta", "cpu"})
        yield
    finally:
        _set_stand_ins({"meta"})


def _set_stand_ins(device_types: set[str]) -> None:
    global _stand_ins
    _stand_ins = device_types
    for cached in (why_emulated, architecture, _runs_triton):
        cached.cache_clear()


def _stands_for_h100(device: torch.device) -> bool:
    # With no GPU, a CUDA tensor can only be fake.
    return device.type in _stand_ins or (device.type == "cuda" and not torch.cuda.is_available())


@functools.cache
def why_emulated(device: torch.device) -> str | None:
    """None if `device` multiplies FP8 matrices itself."""
    if _stands_for_h100(device):
        return None
    if device.type != "cuda":
        return f"{device.type} has no FP8 matrix units"
    if torch.version.cuda is None or torch.cuda.get_device_capability(device) < (8, 9):
        return f"{torch.cuda.get_device_name(device)} is not an NVIDIA GPU of compute capability 8.9 or later"
    return None


@functools.cache
def architecture(device: torch.device) -> Architecture:
    if why_emulated(device) is not None:
        return "none"
    if _stands_for_h100(device):
        return "hopper"
    cuda = tuple(int(part) for part in str(torch.version.cuda).split("."))
    return "hopper" if torch.cuda.get_device_capability(device)[0] == 9 and cuda >= (12, 9) else "other"


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


def uses_kernels(tensor: Tensor) -> bool:
    """Whether work on `tensor` goes to the Triton kernels."""
    if not _runs_triton(tensor.device) or is_left_to_compiler(tensor):
        return False
    # A wrapper subclass has no memory of its own for a kernel to read.
    return type(tensor) in (Tensor, nn.Parameter) or has_no_data(tensor)


def used_on_this_stream(tensor: Tensor) -> None:
    """For a tensor that FSDP's copy-in stream allocated, and might otherwise reuse too soon."""
    if tensor.is_cuda and not has_no_data(tensor):
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    return why_emulated(device) is None and importlib.util.find_spec("triton") is not None
