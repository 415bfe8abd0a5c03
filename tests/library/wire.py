from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collective(NamedTuple):
    kind: str
    dtype: torch.dtype
    # Of the whole result of a gather, and of the whole input of anything else.
    nbytes: int
    ranks: tuple[int, ...]


class Wire(TorchDispatchMode):
    """Records every collective as it reaches the dispatcher, whoever called it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, FakeTensor) for kind in types):
            # Let the subclass go first; its collectives come back here.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        name = func.__name__.replace("_", "")
        kind = next(
            (
                k
                for k in ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")
                if k.replace("_", "") in name
            ),
            None,
        )
        if func.namespace == "c10d" and kind:
            payload = args[1] if kind in ("reduce_scatter", "all_to_all") else args[0]
            group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
        elif func.namespace == "_c10d_functional" and kind:
            payload = result if kind == "all_gather" else args[0]
            group = args[-1]
            if isinstance(group, str):
                group = dist.distributed_c10d._resolve_process_group(group)
        else:
            return result
        parts = tree_leaves(payload)
        nbytes = sum(part.nbytes for part in parts)
        self.calls.append(
            Collective(kind, parts[0].dtype, nbytes, tuple(dist.get_process_group_ranks(group)))
        )
        return result

    def of(self, kind, ranks=None):
        return [call for call in self.calls if call.kind == kind and (ranks is None or call.ranks == ranks)]

    def bytes_of(self, kind, ranks=None):
        return sum(call.nbytes for call in self.of(kind, ranks))


def ranks_of(mesh):
    return tuple(mesh.mesh.tolist())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return {name: whole(p.grad).clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_on_all_ranks(tensor, group=None):
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(copies, tensor.contiguous(), group)
    for other in copies:
        torch.testing.assert_close(other, tensor, rtol=0, atol=0, equal_nan=True)
