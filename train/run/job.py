"""The ranks of one launch: their process groups, and how they agree on an error."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from ..errors import UserError
from .layout import Layout

T = TypeVar("T")


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def choose_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    needed, found = max(index + 1, ranks_on_this_node()), torch.cuda.device_count()
    if needed > found:
        raise UserError(
            f"This node runs {needed} rank(s) and has {found} GPU(s). "
            "Start one rank for each GPU, or pass --training.device cpu."
        )
    return torch.device("cuda", index)


class Team:
    """All ranks over a gloo group of their own. One thread at a time may use it."""

    def __init__(self, timeout: timedelta) -> None:
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
        self.rank = dist.get_rank()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. Where one rank meets a UserError or OSError, all ranks raise it."""
        outcome: T | UserError
        try:
            outcome = work()
        except UserError as error:
            outcome = error
        except OSError as error:
            outcome = UserError(f"Rank {self.rank}: {error}")
        outcomes: list = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome, group=self.group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        values: list = [None] * dist.get_world_size() if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        return self.each(work if self.rank == 0 else lambda: None)[0]  # type: ignore[arg-type, return-value]


class Job:
    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta) -> None:
        self.layout, self.device, self.timeout = layout, device, timeout
        self.mesh = layout.build_mesh(device)
        for group in self.mesh.get_all_groups():
            group.set_timeout(timeout)
        self.team = Team(timeout)
        self.rank = dist.get_rank()
        self.id = self.team.first(lambda: uuid.uuid4().hex[:12])


@contextmanager
def join_job(layout: Layout, device: torch.device, timeout: timedelta) -> Iterator[Job]:
    """Uses the process group that exists, or else makes one from the launcher's environment."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        yield Job(layout, device, timeout)
        return
    store: dist.Store
    if layout.ranks == 1:
        store, rank = dist.HashStore(), 0
    else:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_fresh_prefix(store, rank, layout.ranks, timeout), store)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=rank,
        world_size=layout.ranks,
        timeout=timeout,
        device_id=device if device.type == "cuda" else None,
    )
    # Not after an unexpected error: a clean shutdown would wait for ranks that may be gone.
    try:
        yield Job(layout, device, timeout)
    except UserError:
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _fresh_prefix(store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> str:
    """A prefix that no earlier attempt has used.

    torchrun keeps its store across restarts, so a quick rank would read the address of a dead peer.
    Its restart count cannot serve, because nodes count for themselves.
    """
    mine = uuid.uuid4().hex
    if rank:
        store.set(f"fp8dist/asks/{rank}", mine)
        prefix = store.get(f"fp8dist/answer/{mine}").decode()
        store.add(f"fp8dist/answered/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"fp8dist/answered/{mine}", 0) < ranks - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all {ranks} ranks started within {timeout}")
        for question in store.multi_get([f"fp8dist/asks/{other}" for other in range(1, ranks)]):
            store.set(f"fp8dist/answer/{question.decode()}", mine)
        time.sleep(0.02)
    return mine
