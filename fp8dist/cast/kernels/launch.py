"""The one place where kernels are launched."""

import traceback
from collections.abc import Sequence
from subprocess import CalledProcessError
from typing import Any

import torch
from torch import Tensor

from ..._torch.internals import has_no_data
from ..hardware import NoCompiler
from ..operands import stored
from ..records import take_tensors


@torch.library.custom_op("fp8dist::kernel", mutates_args=())
def _skipped_kernel(name: str, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
    """Stands for a launch on meta or fake tensors, so that a dispatch mode can count its memory traffic."""
    raise RuntimeError(f"{name} mixes tensors that have data with tensors that have none")


_skipped_kernel.register_fake(lambda name, reads, writes: None)


def launch(
    kernel: Any,
    programs: int,
    *args: Any,
    writes: Sequence[Tensor | None],
    updates: Sequence[Tensor | None] = (),
    **constants: Any,
) -> None:
    """Runs `kernel(*args, **constants)` on a one-dimensional grid. The arguments begin with a tensor.

    Each tensor argument counts as read once, except `writes`; `updates` are both read and written.
    """
    if type(programs) is int and programs == 0:
        return
    first = stored(args)
    if has_no_data(first):
        take_tensors(args, tensors := list[Tensor]())
        reads = [
            t for t in {id(t): t for t in tensors}.values() if not any(t is written for written in writes)
        ]
        _skipped_kernel(kernel.fn.__name__, reads, [t for t in (*writes, *updates) if t is not None])
        return
    try:
        if first.is_cuda and first.device.index != torch.cuda.current_device():
            # Triton launches on the current device, wherever the tensors are.
            with torch.cuda.device(first.device):
                kernel[(programs,)](*args, **constants)
        else:
            kernel[(programs,)](*args, **constants)
    except (RuntimeError, OSError, CalledProcessError) as error:
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
        if "triton.runtime.build" in modules:
            raise NoCompiler(
                "Triton could not build the C module that launches fp8dist's GPU kernels. Install a C "
                "compiler and Python's headers (on Debian and Ubuntu: gcc and python3-dev), or name a "
                f"compiler in CC. The cause: {error}"
            ) from error
        raise


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def with_unit_column_stride(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
