"""Times bf16, torchao and fp8dist on one GPU, within a time budget, and writes JSON as it goes.

python -m benchmarks.gpu [--small] [--resume]
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fp8dist.hardware import why_emulated

from .gpu_jobs import LinearJob, StepJob, all_jobs
from .gpu_report import summarize
from .measuring import environment, write_json


class Worker:
    """A process of its own, so that a hang or a CUDA fault costs one measurement and not the run."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self.pool.submit(os.getpid).result()

    def kill(self) -> None:
        for child in multiprocessing.active_children():
            if child.pid == self.pid:
                os.kill(self.pid, signal.SIGKILL)
        self.pool.shutdown()


def run(
    jobs: list[LinearJob | StepJob], device: str, deadline: float, report: dict[str, Any], path: Path
) -> None:
    def save() -> None:
        report["not_reached"] = [
            name for name in map(str, jobs) if name not in report["results"] and name not in report["errors"]
        ]
        report["summary"] = summarize(list(report["results"].values()))
        write_json(path, report)

    save()
    worker = None
    try:
        for job in jobs:
            if str(job) in report["results"] or time.monotonic() >= deadline:
                continue
            worker, started = worker or Worker(), time.monotonic()
            try:
                report["results"][str(job)] = worker.pool.submit(job.run, device).result(deadline - started)
                print(f"{time.monotonic() - started:5.1f} s  {job}", flush=True)
            except TimeoutError:
                break
            except Exception as error:
                report["errors"][str(job)] = f"{error!r}\n{error.__cause__ or ''}"
                print(f"FAILED   {job}: {error!r}"[:400], flush=True)
                worker.kill()
                worker = None
            save()
        else:
            if worker is not None:
                worker.pool.shutdown()
    finally:
        if worker is not None:
            worker.kill()


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes on the CPU, to check the benchmark")
    parser.add_argument("--seconds", type=float, default=460, help="the time budget")
    parser.add_argument("--only", default="", help='only jobs whose name holds this, such as "linear eager"')
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/gpu.json"))
    parser.add_argument("--resume", action="store_true", help="add what the output file still lacks")
    args = parser.parse_args()
    if not args.small:
        reason = why_emulated(torch.device("cuda")) if torch.cuda.is_available() else "there is no GPU"
        if reason:
            parser.error(f"{reason}; --small runs on a CPU")
    jobs = [job for job in all_jobs(args.small) if args.only in str(job)]
    if not jobs:
        parser.error(f"no job's name holds {args.only!r}")

    report: dict[str, Any] = {
        "environment": environment() | {"small": args.small},
        "results": {},
        "errors": {},
    }
    if args.resume and args.output.exists():
        earlier = json.loads(args.output.read_text())
        if earlier["environment"] != report["environment"]:
            parser.error(f"{args.output} was measured on {earlier['environment']}; choose another --output")
        report["results"] = earlier["results"]
    run(jobs, "cpu" if args.small else "cuda", started + args.seconds, report, args.output)

    for name, figures in report["summary"].items():
        print(name)
        for label, value in figures.items():
            print(f"    {label}: {round(value, 2) if isinstance(value, float) else value}")
    print(f"Wrote {args.output}.")
    if report["not_reached"]:
        print(f"{len(report['not_reached'])} jobs did not fit in the budget; --resume continues.")
    if report["errors"]:
        sys.exit(f"{len(report['errors'])} jobs failed; their tracebacks are in the file.")


if __name__ == "__main__":
    main()
