"""Counts the memory and the collectives of whatever runs under it, on real or fake tensors."""

import weakref
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..torch_private import TorchDispatchMode, collective_group, inner_tensors, tree_leaves

# By a part of the operator name: the kind, and how many times the size of its input a rank
# sends in a group of n, by NCCL's ring algorithms.
_COLLECTIVES = {
    "allgather": ("all-gather", lambda n: n - 1),
    "reducescatter": ("reduce-scatter", lambda n: (n - 1) / n),
    "allreduce": ("all-reduce", lambda n: 2 * (n - 1) / n),
    "alltoall": ("all-to-all", lambda n: (n - 1) / n),
}


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.bytes_sent: Counter[str] = Counter()
        self.peak_bytes = 0
        self.live_bytes = 0
        self._sizes: dict[int, int] = {}
        self._storages: dict[int, weakref.ref] = {}

    def track(self, tensors: Any) -> None:
        """Counts tensors that exist already."""
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, Tensor):
                for plain in inner_tensors(tensor):
                    if plain.device.type != "meta":
                        self._track_storage(plain.untyped_storage())

    def _track_storage(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            self._storages[key] = weakref.ref(storage, lambda _: self._forget(key))
            self._sizes[key] = storage.nbytes()
            self.live_bytes += storage.nbytes()

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)
        del self._storages[key]

    def recount(self) -> None:
        """FSDP frees and refills gathered weights by resizing their storage, which no operator shows."""
        for key, reference in list(self._storages.items()):
            if (storage := reference()) is not None:
                self.live_bytes += storage.nbytes() - self._sizes[key]
                self._sizes[key] = storage.nbytes()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The wrapper goes first, and its local operations come back here.
        result = func(*args, **(kwargs or {}))
        self.track(result)
        if func.namespace in ("c10d", "_c10d_functional", "_dtensor"):
            self._count_collective(func, args)
        if func.namespace in ("c10d", "fsdp") or self.live_bytes > 1.001 * self.peak_bytes:
            self.recount()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _count_collective(self, func: Any, args: tuple) -> None:
        name = func.__name__.replace("_", "")
        for marker, (kind, multiple) in _COLLECTIVES.items():
            if marker in name and (ranks := dist.get_world_size(collective_group(args))) > 1:
                # The in-place collectives take their output first.
                source = args[1] if func.namespace == "c10d" and kind != "all-reduce" else args[0]
                self.calls[kind] += 1
                self.bytes_sent[kind] += round(
                    multiple(ranks) * sum(part.nbytes for part in tree_leaves(source))
                )
