"""The one place where kernels are launched."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import has_no_data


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
    """Runs `kernel(*args, **constants)` on a one-dimensional grid. The first argument is a tensor.

    Tensor arguments count as read, except `writes`; `updates` are both read and written.
    """
    if programs == 0:
        return
    first = args[0]
    if has_no_data(first):
        reads = [a for a in args if isinstance(a, Tensor) and not any(a is written for written in writes)]
        _skipped_kernel(kernel.fn.__name__, reads, [t for t in (*writes, *updates) if t is not None])
    elif first.is_cuda and first.device.index != torch.cuda.current_device():
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.device):
            kernel[(programs,)](*args, **constants)
    else:
        kernel[(programs,)](*args, **constants)


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def with_unit_column_stride(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
