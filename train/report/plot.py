"""Loss curves and FP8 health maps, as PNG files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ..errors import UserError
from ..run.directory import RunDirectory
from .json_lines import read_rows

Rows = list[dict[str, Any]]

_TENSORS = {"input": "input", "weight": "weight", "grad_output": "output gradient"}
_MEASURES = {"amax": "amax", "underflow": "underflow", "saturated": "saturation"}
_SMALLEST_SHARE = 1e-6
_MOST_LAYER_LABELS = 16


def plot(run_dirs: Sequence[Path], out: Path | None = None) -> list[Path]:
    runs = [RunDirectory(path) for path in run_dirs]
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs]
    metrics = [read_rows(run.metrics) if run.metrics.is_file() else [] for run in runs]
    for run, rows in zip(runs, metrics, strict=True):
        if not rows:
            raise UserError(f"No steps are logged in {run.metrics}")
    out = out or runs[0].path / "plots"
    out.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"text.usetex": False, "font.size": 9}):
        figures = {"loss.png": loss_figure(names, metrics)}
        for number, (run, name) in enumerate(zip(runs, names, strict=True), 1):
            if run.health.is_file() and (rows := read_rows(run.health)):
                figures["health.png" if len(runs) == 1 else f"health-{number}.png"] = health_figure(
                    name, rows
                )
        for file, figure in figures.items():
            figure.savefig(out / file, dpi=110)
    return [out / file for file in figures]


def _series(rows: Rows, key: str) -> np.ndarray:
    """Steps and values. A null becomes NaN, which leaves a gap."""
    return np.array([(row["step"], row[key]) for row in rows if key in row], dtype=float).reshape(-1, 2).T


def loss_figure(names: Sequence[str], metrics: Sequence[Rows]) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    whole, late = figure.subplots(1, 2)
    lines = []
    for number, rows in enumerate(metrics):
        color = f"C{number}"
        for axes, shown in ((whole, rows), (late, rows[len(rows) // 2 :])):
            line = axes.plot(*_series(shown, "loss"), color=color, linewidth=1, alpha=0.8, marker=",")[0]
            axes.plot(*_series(shown, "validation_loss"), "o", color=color, markeredgecolor="black")
            for row in shown:
                if "skipped" in row:
                    axes.axvline(row["step"], color=color, linestyle=":")
        lines.append(line)
    validated = any("validation_loss" in row for rows in metrics for row in rows)
    whole.set_title("Training loss" + (" (dots: validation)" if validated else ""))
    late.set_title("The second half")
    for axes in (whole, late):
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.grid(alpha=0.3)
    # A name is plain text. As a label it would vanish if it began with _, and be mathematics between $ signs.
    for text, name in zip(whole.legend(lines, ["run"] * len(lines)).get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
    return figure


def health_figure(name: str, rows: Rows) -> Figure:
    layers = list(dict.fromkeys(layer for row in rows for layer in row["layers"]))
    steps = [row["step"] for row in rows]
    figure = Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle(
        f"FP8 health of {name} (underflow and saturation are shares of values; grey is zero or no value)",
        parse_math=False,
    )
    grid = figure.subplots(len(_MEASURES), len(_TENSORS), sharex=True, sharey=True)
    colors = matplotlib.colormaps["viridis"].with_extremes(bad="0.9")
    for line, (measure, meaning) in zip(grid, _MEASURES.items(), strict=True):
        for axes, (tensor, title) in zip(line, _TENSORS.items(), strict=True):
            cells = [
                [row["layers"].get(layer, {}).get(tensor, {}).get(measure) for row in rows]
                for layer in layers
            ]
            values = np.array(cells, dtype=float)
            positive = values[values > 0]
            low, high = _SMALLEST_SHARE, 1.0
            if measure == "amax" and positive.size:
                low, high = positive.min() / 1.1, positive.max() * 1.1
            image = axes.imshow(values, colors, LogNorm(low, high), aspect="auto", interpolation="nearest")
            figure.colorbar(image, ax=axes, format="%g")
            axes.set_title(f"{title}: {meaning}")
    # An odd stride, so that the labels do not all fall on the same one of a block's four layers.
    labelled = range(0, len(layers), (len(layers) - 1) // _MOST_LAYER_LABELS + 1 | 1)
    grid[0, 0].set_yticks(labelled, [layers[index] for index in labelled])
    grid[0, 0].xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    grid[0, 0].xaxis.set_major_formatter(
        FuncFormatter(lambda x, _: str(steps[int(x)]) if 0 <= x < len(steps) else "")
    )
    for axes in grid[-1]:
        axes.set_xlabel("step")
    return figure
