"""The private side of process groups and of the collectives that a compiler can trace."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

# A custom operator can take a group only by its name.
process_group_named: Any = _resolve_process_group


def premultiplier(op: Any) -> float:
    """The factor inside a PREMUL_SUM reduce op."""
    return float(op.__getstate__()[1])


def all_gather_together(tensors: list[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
    """One collective that gathers each of `tensors`, of one dtype, along its first dimension."""
    operators = torch.ops._c10d_functional
    results = operators.all_gather_into_tensor_coalesced(tensors, group.size(), group.group_name)
    return [operators.wait_tensor(result) for result in results]
