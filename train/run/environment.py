"""The software and the machine that a job runs on."""

import importlib.metadata
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .job import Job, ranks_on_this_node


def fp8dist_version() -> str:
    try:
        return importlib.metadata.version("fp8dist")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def versions() -> dict[str, str | None]:
    return {
        "fp8dist": fp8dist_version(),
        "torch": str(torch.__version__),
        "triton": _triton_version(),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
    }


def _triton_version() -> str | None:
    try:
        import triton  # Its distribution goes by several names.
    except ImportError:
        return None
    return triton.__version__


def hardware(job: Job) -> dict[str, Any]:
    """Collective. The device is this rank's."""
    device = job.device
    return {
        "device": device.type,
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "memory_gib": round(memory_bytes(device) / 2**30, 1),
        "ranks": job.layout.ranks,
        "nodes": len(set(job.team.each(platform.node))),
    }


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def memory_bytes(device: torch.device) -> int:
    """All of a GPU's memory, or what the ranks of this node may use of the host's, together."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroup_limits()]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (of_a_rank := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(of_a_rank * ranks_on_this_node())
    return min(limits)


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of a container or a SLURM job, under cgroups 2 or 1. A limit on any enclosing group holds too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if file := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
                group = Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError):  # With no limit, it is missing or says "max".
                        yield int((root / "sys/fs/cgroup" / controller / folder / file).read_text())
