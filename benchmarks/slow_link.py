"""FSDP2 between two network namespaces: bytes on the link, and step time at limited rates. Needs root.

python -m benchmarks.slow_link [--only bytes|rates|nodes] [--small]
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .contenders import FP8DIST, TORCHAO, UNCONVERTED
from .link_rank import Run
from .measuring import environment, print_table, write_json
from .namespaces import LINK, two_nodes

SHAPE = {"dim": 256, "n_layers": 4, "n_heads": 4, "ffn_dim": 768, "vocab_size": 128}
OURS = Run("fp8dist rowwise", "fp8")
OURS_IN_BF16 = OURS._replace(reduction="bf16")
# torchao's best comes first.
BASELINES = [Run(name, reduction) for reduction in ("bf16", "fp32") for name in (*TORCHAO, UNCONVERTED)]


def run_ranks(
    ranks: int, runs: list[Run], shape: dict[str, int], rates: Sequence[float] = (), rounds: int = 0
) -> dict[str, Any]:
    """Half of the ranks run in each namespace."""
    with tempfile.TemporaryDirectory() as folder, two_nodes() as nodes:
        plan = {"ranks": ranks, "runs": runs, "shape": shape, "rates": rates, "rounds": rounds}
        write_json(Path(folder, "plan.json"), plan)
        processes = []
        try:
            for rank in range(ranks):
                node = rank // (ranks // 2)
                command = [sys.executable, "-m", "benchmarks.link_rank", folder, str(rank)]
                variables = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "GROUP_RANK": str(node)}
                in_node = ["ip", "netns", "exec", nodes[node], *command]
                processes.append(subprocess.Popen(in_node, env=variables, cwd=Path(__file__).parents[1]))
            while (codes := {process.poll() for process in processes}) != {0}:
                if codes - {0, None}:
                    sys.exit("A rank failed; its error is above.")
                time.sleep(0.2)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return json.loads(Path(folder, "results.json").read_text())


def _bytes_per_parameter(result: dict[str, Any]) -> float:
    """With two ranks, both directions together carry each collective's whole buffer once."""
    return result["link_bytes"] / result["parameters"]


def bytes_on_the_wire(shape: dict[str, int]) -> dict[str, Any]:
    runs = [
        *BASELINES,
        OURS._replace(reduction="fp32"),
        OURS_IN_BF16,
        *(Run(name, "fp8") for name in FP8DIST),
    ]
    pairs = [(run, run._replace(reshard=False)) for run in runs]
    results = run_ranks(2, [run for pair in pairs for run in pair], shape)
    print_table(
        ["bytes a parameter a step", "resharding after forward", "not resharding"],
        [[pair[0], *(_bytes_per_parameter(results[str(run)]) for run in pair)] for pair in pairs],
    )
    return results


def vanishing_rate(rates: Sequence[float], speed_ups: Sequence[float]) -> str:
    """Where the speed-up falls to 1.05, interpolated on logarithmic scales."""
    speed_ups = [speed_up / 1.05 for speed_up in speed_ups]
    if speed_ups[0] <= 1:
        return f"below {rates[0]:g}"
    for (slow, gain), (fast, loss) in itertools.pairwise(zip(rates, speed_ups, strict=True)):
        if loss <= 1:
            return f"{slow * (fast / slow) ** (math.log(gain) / math.log(gain / loss)):.0f}"
    return f"above {rates[-1]:g}"


def step_times(shape: dict[str, int], rates: Sequence[float], rounds: int) -> dict[str, Any]:
    runs = [*BASELINES, OURS_IN_BF16, OURS]
    results = run_ranks(2, runs, shape, rates, rounds)
    seconds = {run: list(results[str(run)]["seconds"].values()) for run in runs}
    columns = [f"{rate:g} Mbit/s" for rate in rates]
    print_table(["seconds a step", *columns], [[run, *times] for run, times in seconds.items()])
    rows = []
    for run in BASELINES:
        speed_ups = [theirs / ours for theirs, ours in zip(seconds[run], seconds[OURS], strict=True)]
        rows.append([run, *speed_ups, vanishing_rate(rates, speed_ups)])
    print_table([f"speed-up of {OURS}, over", *columns, "under 5% from, Mbit/s"], rows)
    return results


def bytes_between_nodes(shape: dict[str, int]) -> dict[str, Any]:
    runs = [Run("fp8dist rowwise", reduction) for reduction in ("fp32", "bf16", "fp8 flat", "fp8")]
    results = run_ranks(4, runs, shape)
    print_table(
        ["2 x 2 ranks", "bytes between nodes, a parameter a step"],
        [[run, _bytes_per_parameter(results[str(run)])] for run in runs],
    )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bytes", "rates", "nodes"])
    parser.add_argument("--rates", type=float, nargs="+", default=[10, 100, 500, 2500, 10000], help="Mbit/s")
    parser.add_argument("--rounds", type=int, default=5, help="at most; the fastest counts")
    parser.add_argument("--small", action="store_true", help="one block, to check the benchmark")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/slow_link.json"))
    args = parser.parse_args()
    if args.rounds < 1 or min(args.rates) <= 0:
        parser.error("--rounds and --rates must be positive")
    shape = SHAPE | ({"dim": 128, "ffn_dim": 256, "n_layers": 1} if args.small else {})
    sections = {
        "bytes": lambda: bytes_on_the_wire(shape),
        "nodes": lambda: bytes_between_nodes(shape),
        "rates": lambda: step_times(shape, sorted(set(args.rates)), args.rounds),
    }
    report: dict[str, Any] = {"environment": environment(), "shape": shape}
    try:
        for name in [args.only] if args.only else sections:
            report[name] = sections[name]()
            write_json(args.output, report)
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        cause = getattr(error, "stderr", None) or error
        sys.exit(f"Cannot make network namespaces, which takes root and iproute2: {str(cause).strip()}")


if __name__ == "__main__":
    main()
