"""Timing and reporting that the benchmarks share."""

import json
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch


def gpu_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def best_seconds(
    contenders: Mapping[str, Callable[[], object]],
    clock: Callable[[], float] = time.process_time,
    rounds: int = 5,
    round_seconds: float = 0.05,
    warm_ups: int = 2,
) -> dict[str, float]:
    """Seconds for one call, in the fastest of `rounds` rounds in which the contenders take turns."""

    def timed(function: Callable[[], object], calls: int) -> float:
        start = clock()
        for _ in range(calls):
            function()
        return (clock() - start) / calls

    calls = {}
    for name, function in contenders.items():
        estimate = min(timed(function, 1) for _ in range(warm_ups))
        calls[name] = max(1, round(round_seconds / max(estimate, 1e-5)))
    turns = [
        {name: timed(function, calls[name]) for name, function in contenders.items()} for _ in range(rounds)
    ]
    return {name: min(turn[name] for turn in turns) for name in contenders}


def environment() -> dict[str, object]:
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    facts: dict[str, object] = {"cpu": names[0] if names else platform.processor(), "cores": os.cpu_count()}
    if torch.cuda.is_available():
        facts["gpu"] = torch.cuda.get_device_name()
    for package in ("torch", "triton", "torchao"):
        try:
            facts[package] = version(package)
        except PackageNotFoundError:
            facts[package] = None
    return facts


def write_json(path: Path, results: object) -> None:
    """A reader, or a kill, never meets half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, indent=2) + "\n")
    partial.replace(path)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the docs show it."""
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |")
    print(flush=True)
