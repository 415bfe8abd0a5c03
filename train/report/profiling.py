"""A profiler trace or a memory snapshot of one step."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from ..config import ProfileConfig
from ..torch_private import cuda_memory_snapshot

logger = logging.getLogger(__name__)


@contextmanager
def profiled(
    settings: ProfileConfig, step: int, rank: int, device: torch.device, folder: Path
) -> Iterator[None]:
    with ExitStack() as recorders:
        if rank in settings.ranks and step in (settings.trace_step, settings.memory_step):
            folder.mkdir(exist_ok=True)
            name = f"step{step}-rank{rank}"
            memory_in_trace = step == settings.memory_step and device.type == "cpu"
            if step == settings.trace_step or memory_in_trace:
                recorders.enter_context(_trace(folder / f"trace-{name}.json.gz", memory_in_trace))
            if step == settings.memory_step and device.type == "cuda":
                recorders.enter_context(cuda_memory_snapshot(folder / f"memory-{name}.pickle"))
            logger.info("Profiling step %d into %s", step, folder)
        yield


@contextmanager
def _trace(path: Path, with_memory: bool) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True, profile_memory=with_memory, acc_events=True) as profile:
        yield
    profile.export_chrome_trace(str(path))
