"""Validation loss of a small Llama under each FP8 setting, over several seeds. Run again, it carries on.

python -m benchmarks.convergence FOLDER [--out runs/convergence] [--plot docs/images/convergence.png]

FOLDER holds valid.txt, which is trained on, and test.txt, as WikiText-2 does.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .measuring import environment, print_table

_BASELINE = "no FP8"
_FP8_GRADIENTS = {"float8.reduce_scatter": "true"}
_BF16_ADAMW = {"optimizer.name": "adamw_bf16"}
_FP8_SWIGLU = {"float8.save_swiglu": "true"}

# The number of ranks, and what differs from the rowwise recipe with fp32 AdamW.
VARIANTS: dict[str, tuple[int, dict[str, str]]] = {
    _BASELINE: (1, {"float8.recipe": "none"}),
    **{
        recipe: (1, {"float8.recipe": recipe}) for recipe in ("rowwise", "tensorwise", "blockwise", "delayed")
    },
    "rowwise, bf16 AdamW": (1, _BF16_ADAMW),
    "rowwise, SwiGLU saved in FP8": (1, _FP8_SWIGLU),
    "rowwise, FP8 head": (1, {"float8.head": "true"}),
    "rowwise, FP8 gradients": (4, _FP8_GRADIENTS),
    "rowwise, FP8 gradients, bf16 AdamW, SwiGLU": (4, _FP8_GRADIENTS | _BF16_ADAMW | _FP8_SWIGLU),
}


def train(name: str, seed: int, args: argparse.Namespace) -> dict[int, float]:
    """Validation loss by step."""
    ranks, changes = VARIANTS[name]
    folder = args.out.resolve() / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}-{args.steps}-steps-seed-{seed}"
    if args.steps not in _validation_losses(folder):
        settings = {
            "run.dir": folder,
            "data.path": args.folder.resolve() / "valid.txt",
            "data.validation_path": args.folder.resolve() / "test.txt",
            "training.steps": args.steps,
            "training.seed": seed,
            "validation.interval": max(args.steps // 4, 1),
            "validation.batches": args.validation_batches,
            "checkpoint.interval": 0,
            "metrics.health_interval": 0,
            "metrics.interval": 50,
            "wandb.mode": "disabled",
            "optimizer.name": "adamw",
            "float8.save_swiglu": "false",
            "float8.reduce_scatter": "false",
        } | changes
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        launcher = [*torchrun, "--nproc-per-node", str(ranks)] if ranks > 1 else []
        overrides = [str(word) for key, value in settings.items() for word in (f"--{key}", value)]
        run = subprocess.run(
            [sys.executable, *launcher, "-m", "fp8dist_train", "debug", *overrides],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        if run.returncode:
            raise RuntimeError(f"{name}, seed {seed}, failed:\n{run.stdout[-2000:]}{run.stderr[-4000:]}")
    losses = _validation_losses(folder)
    print(f"{name}, seed {seed}: {losses[args.steps]:.4f}", file=sys.stderr, flush=True)
    return losses


def _validation_losses(folder: Path) -> dict[int, float]:
    path = folder / "metrics.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {row["step"]: row["validation_loss"] for row in rows if "validation_loss" in row}


def gaps(curves: dict[str, list[dict[int, float]]], name: str, step: int) -> list[float]:
    """For each seed, how many percent the loss is above the same seed's without FP8."""
    pairs = zip(curves[name], curves[_BASELINE], strict=True)
    return [100 * (curve[step] / baseline[step] - 1) for curve, baseline in pairs]


def report(curves: dict[str, list[dict[int, float]]], step: int) -> None:
    rows = []
    for name, seeds in curves.items():
        losses, above = [curve[step] for curve in seeds], gaps(curves, name, step)
        mean = statistics.mean(losses)
        rows.append(
            [
                name,
                VARIANTS[name][0],
                f"{mean:.4f}",
                f"{100 * (max(losses) - min(losses)) / mean:.2f}%",
                f"{statistics.mean(above):+.2f}%",
                ", ".join(f"{gap:+.2f}" for gap in above),
            ]
        )
    print_table(["setting", "ranks", "mean loss", "spread of seeds", "against no FP8", "by seed, %"], rows)


def plot(curves: dict[str, list[dict[int, float]]], step: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for row, (name, seeds) in enumerate(curves.items()):
        steps, color = sorted(seeds[0]), f"C{row}"
        left.plot(steps, [statistics.mean(curve[s] for curve in seeds) for s in steps], color=color, lw=1)
        above = gaps(curves, name, step)
        right.plot(above, [row] * len(above), "o", color=color, alpha=0.5)
        right.plot(statistics.mean(above), row, "|", color=color, markersize=16, markeredgewidth=2)
    left.set(xlabel="step", ylabel="validation loss, mean of the seeds")
    right.axvspan(-0.5, 0.5, color="0.92", zorder=0)
    right.set_yticks(range(len(curves)), list(curves))
    right.set(xlabel="final loss against no FP8, %\n(dots: seeds; bar: mean; grey: target)")
    right.locator_params(axis="x", nbins=5)
    right.invert_yaxis()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/convergence"))
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation-batches", type=int, default=64)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="SETTING")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    names = list(dict.fromkeys([_BASELINE, *args.only]))
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {name: [pool.submit(train, name, seed, args) for seed in range(args.seeds)] for name in names}
        curves = {name: [run.result() for run in seeds] for name, seeds in runs.items()}
    print(environment(), end="\n\n")
    report(curves, args.steps)
    if args.plot:
        plot(curves, args.steps, args.plot)


if __name__ == "__main__":
    main()
