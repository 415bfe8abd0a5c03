"""Loss curves and FP8 health maps, as PNG files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .comparison import Rows, Run
from .json_lines import read_rows

# Imported where it is used: the ranks of a job need not all build matplotlib's cache of fonts.
if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_TENSORS = {"input": "input", "weight": "weight", "grad_output": "output gradient"}
_MEASURES = {"amax": "amax", "underflow": "underflow", "saturated": "saturation"}
_SMALLEST_SHARE = 1e-6
_MOST_LAYER_LABELS = 16


def plot(runs: Sequence[Run], out: Path) -> list[Path]:
    import matplotlib

    out.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"text.usetex": False, "font.size": 9}):
        figures = {"loss.png": loss_figure(runs)}
        for number, run in enumerate(runs, 1):
            samples = read_rows(run.folder.health) if run.folder.health.is_file() else []
            if rows := [row for row in samples if row.get("layers")]:
                file = "health.png" if len(runs) == 1 else f"health-{number}.png"
                figures[file] = health_figure(run.name, rows)
        for file, figure in figures.items():
            figure.savefig(out / file, dpi=110)
    return [out / file for file in figures]


def loss_figure(runs: Sequence[Run]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 4), layout="constrained")
    whole, late = figure.subplots(1, 2)
    colors = {run: f"C{number}" for number, run in enumerate(runs)}
    sound = [run for run in runs if run.diverged_at is None]
    lines = _draw_losses(whole, colors, start=0)
    _draw_losses(late, {run: colors[run] for run in sound or runs}, start=0.5)
    validated = any(run.series("validation_loss").size for run in runs)
    whole.set_title("Training loss" + (" (dots: validation)" if validated else ""))
    late.set_title("The second half" + (", without diverged runs" if 0 < len(sound) < len(runs) else ""))
    for axes in (whole, late):
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.grid(alpha=0.3)
    # A name is plain text. As a label it would vanish if it began with _, and be mathematics between $ signs.
    for text, run in zip(whole.legend(lines, ["run"] * len(lines)).get_texts(), runs, strict=True):
        text.set(text=run.name + ("" if run in sound else " (diverged)"), parse_math=False)
    return figure


def _draw_losses(axes: "Axes", colors: dict[Run, str], start: float) -> list["Line2D"]:
    """From a share of each run's rows on. An exploded loss leaves by the top, and flattens no other curve."""
    lines, in_view = [], []
    for run, color in colors.items():
        rows = run.rows[int(start * len(run.rows)) :]
        losses, validations = (run.series(key, rows) for key in ("loss", "validation_loss"))
        lines += axes.plot(*losses, color=color, linewidth=1, alpha=0.8, marker=",")
        axes.plot(*validations, "o", color=color, markeredgecolor="black")
        skipped = [row["step"] for row in rows if "skipped" in row]
        axes.vlines(skipped, 0, 1, color, ":", transform=axes.get_xaxis_transform())
        ceiling = np.fmax(run.exploded_above, 1.5 * run.losses[0]) if run.losses.size else 0
        in_view += [values[values <= ceiling] for values in (losses[1], validations[1])]
    if (values := np.concatenate(in_view)).size:
        margin = 0.05 * np.ptp(values) or 0.05
        axes.set_ylim(values.min() - margin, values.max() + margin)
    return lines


def health_figure(name: str, rows: Rows) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    layers = list(dict.fromkeys(layer for row in rows for layer in row["layers"]))
    steps = [row["step"] for row in rows]
    figure = Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle(
        f"FP8 health of {name} (underflow and saturation are shares of values; grey is zero or no value)",
        parse_math=False,
    )
    grid = figure.subplots(len(_MEASURES), len(_TENSORS), sharex=True, sharey=True)
    colors = colormaps["viridis"].with_extremes(bad="0.9")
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
