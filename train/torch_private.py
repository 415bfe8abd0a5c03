"""Every private PyTorch API that the trainer uses, so that an upgrade has one file to check."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo import mark_dynamic
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensorMode", "TorchDispatchMode", "mark_dynamic", "tree_leaves"]


@contextmanager
def cuda_memory_snapshot(path: Path) -> Iterator[None]:
    """Written after an out-of-memory error too, which is when it is most wanted."""
    torch.cuda.memory._record_memory_history()
    try:
        yield
    finally:
        torch.cuda.memory._dump_snapshot(str(path))
        torch.cuda.memory._record_memory_history(enabled=None)


def init_fake_process_group(ranks: int) -> None:
    """Rank 0 of a job whose collectives return at once."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def collective_group(args: tuple) -> dist.ProcessGroup:
    """The group among the arguments of a collective operator. The functional ones end with its name."""
    for argument in args:
        if isinstance(argument, torch.ScriptObject) and "ProcessGroup" in str(argument._type()):  # type: ignore[attr-defined]
            return dist.ProcessGroup.unbox(argument)
    group = args[-1]
    return dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors inside any nest of wrapper subclasses."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [plain for part in parts if isinstance(part, torch.Tensor) for plain in inner_tensors(part)]
