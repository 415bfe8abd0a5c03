"""Times bf16, torchao and fp8dist on one GPU, within a time budget, and writes JSON as it goes.

python -m benchmarks.gpu [--only PATTERN ...] [--profile] [--small] [--resume]
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from fp8dist.cast.hardware import why_emulated

from .gpu_jobs import all_jobs
from .gpu_report import summarize
from .gpu_schedule import Job, run_jobs
from .measuring import environment, write_json


def print_profile(profile: dict[str, Any]) -> None:
    kernels = profile["kernels"]
    total = sum(kernel["ms"] for kernel in kernels.values())
    print(f"    {total:8.2f} ms in all, with {profile['micro_batches']} micro-batches")
    for name, kernel in list(kernels.items())[:25]:
        print(f"    {kernel['ms']:8.2f} ms {kernel['calls']:4} x {name.removeprefix('void ')[:80]}")


def run(
    jobs: Sequence[Job], device: str, deadline: float, processes: int, report: dict[str, Any], path: Path
) -> None:
    def save() -> None:
        report["not_reached"] = [
            name for name in map(str, jobs) if name not in report["results"] and name not in report["errors"]
        ]
        report["summary"] = summarize(list(report["results"].values()))
        write_json(path, report)

    save()
    started, remaining = time.monotonic(), [job for job in jobs if str(job) not in report["results"]]
    for job, (result, error) in run_jobs(remaining, device, deadline, processes):
        if error:
            report["errors"][str(job)] = error
            print(f"FAILED  {job}\n{error[-600:]}", flush=True)
        else:
            report["results"][str(job)] = result
            report["errors"].pop(str(job), None)
            print(f"{time.monotonic() - started:4.0f} s  {job}", flush=True)
            if "profile" in result:
                print_profile(result["profile"])
        save()


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes on the CPU, to check the benchmark")
    parser.add_argument("--seconds", type=float, default=460, help="the time budget")
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="PATTERN",
        help='only jobs whose name holds one of these, such as "linear eager" or "step*1b: fp8dist"',
    )
    parser.add_argument("--list", action="store_true", help="print the jobs' names, in order, and run none")
    parser.add_argument("--profile", action="store_true", help="also give each step's GPU time by kernel")
    parser.add_argument(
        "--processes",
        type=int,
        default=min(24, 3 * (os.cpu_count() or 1) // 2),
        help="jobs that compile together, before each is timed alone",
    )
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/gpu.json"))
    parser.add_argument("--resume", action="store_true", help="add what the output file still lacks")
    args = parser.parse_args()
    if args.processes < 1:
        parser.error("--processes must be positive")
    jobs = all_jobs(args.small, args.profile)
    if args.only:
        matches = {part: [job for job in jobs if fnmatchcase(str(job), f"*{part}*")] for part in args.only}
        if unmatched := [part for part, found in matches.items() if not found]:
            parser.error(f"no job's name holds {unmatched[0]!r}; --list prints them")
        jobs = [job for job in jobs if any(job in found for found in matches.values())]
    if args.list:
        print(*jobs, sep="\n")
        return
    if not args.small:
        reason = why_emulated(torch.device("cuda")) if torch.cuda.is_available() else "there is no GPU"
        if reason:
            parser.error(f"{reason}; --small runs on a CPU")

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
    run(jobs, "cpu" if args.small else "cuda", started + args.seconds, args.processes, report, args.output)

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
