"""Logged runs, read back and set side by side."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..config import flatten
from ..errors import UserError
from ..run.directory import RunDirectory
from ..run.record import RunRecord
from .console import printable
from .json_lines import read_rows

Rows = list[dict[str, Any]]

# These differ between any two runs, and explain no difference in their results.
_LABELS = ("run.", "wandb.")
# Fewer high losses than this, or lower ones, may be hard batches.
_SUSTAINED_ROWS, _BEYOND_ANY_BATCH = 5, 5


@dataclass(eq=False)
class Run:
    name: str
    folder: RunDirectory
    rows: Rows

    def series(self, key: str, rows: Rows | None = None) -> np.ndarray:
        """Steps and values. A null becomes NaN, which leaves a gap in a curve."""
        pairs = [(row["step"], row[key]) for row in rows or self.rows if key in row]
        try:
            return np.array(pairs, dtype=float).reshape(-1, 2).T
        except (TypeError, ValueError):
            raise UserError(f"{self.folder.metrics} has a {key} that is not a number") from None

    def finite(self, key: str) -> np.ndarray:
        values = self.series(key)[1]
        return values[np.isfinite(values)]

    @cached_property
    def losses(self) -> np.ndarray:
        return self.finite("loss")

    @cached_property
    def exploded_above(self) -> float:
        """Far above the first loss or the best tenth of the run, and beyond the noise of a loss near zero."""
        losses = self.losses[self.losses > 0]  # A batch in which no token counts has a loss of 0.
        parts = [part for part in (losses[:1], *np.array_split(losses, 10)) if part.size]
        return 2 * min((float(np.median(part)) for part in parts), default=0) + 1

    @cached_property
    def diverged_at(self) -> int | None:
        """The logged step from which the run never came back."""

        def is_above(row: dict[str, Any], limit: float) -> bool:
            return "skipped" in row or "exploded" in row or row.get("loss") is None or row["loss"] > limit

        limit = self.exploded_above
        last = list(itertools.takewhile(lambda row: is_above(row, limit), reversed(self.rows)))
        is_certain = len(last) >= _SUSTAINED_ROWS or any(
            is_above(row, _BEYOND_ANY_BATCH * limit) for row in last
        )
        return last[-1]["step"] if is_certain else None

    def settings(self) -> dict[str, Any]:
        """Empty for metrics that were copied without their run.json."""
        try:
            return flatten(RunRecord.model_validate_json(self.folder.record.read_bytes()).config)
        except (OSError, ValueError):
            return {}


def read_runs(paths: Sequence[Path]) -> list[Run]:
    folders = [RunDirectory(path) for path in paths]
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    runs = []
    for name, folder in zip(names, folders, strict=True):
        rows = read_rows(folder.metrics) if folder.metrics.is_file() else []
        if not rows:
            raise UserError(f"No steps are logged in {folder.metrics}")
        runs.append(Run(printable(name).replace("\n", r"\n").replace("\t", r"\t"), folder, rows))
    return runs


def comparison_table(runs: Sequence[Run]) -> str:
    """A line for each run: its results, and then the settings in which the runs differ."""
    settings = [run.settings() for run in runs]
    shown = [
        {key: printable(json.dumps(value, ensure_ascii=False)) for key, value in of_run.items()}
        for of_run in settings
    ]
    differing = [
        key
        for key in dict.fromkeys(key for of_run in shown for key in of_run)
        if not key.startswith(_LABELS) and len({of_run[key] for of_run in shown if key in of_run}) > 1
    ]
    lines = [
        _results(run) | {key: of_run.get(key, "-") for key in differing}
        for run, of_run in zip(runs, shown, strict=True)
    ]
    columns = [[heading, *(line[heading] for line in lines)] for heading in lines[0]]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _results(run: Run) -> dict[str, str]:
    validations, speeds = run.finite("validation_loss"), run.finite("tokens_per_second")
    last_losses = run.series("loss")[1, -1:]
    return {
        "run": run.name,
        "step": str(run.rows[-1]["step"]),
        "loss": f"{last_losses[0]:#.5g}" if last_losses.size else "-",
        "best validation": f"{validations.min():#.5g}" if validations.size else "-",
        "tokens/s": f"{np.median(speeds):,.0f}" if speeds.size else "-",
        "skipped": str(sum("skipped" in row for row in run.rows)),
        "diverged": "no" if run.diverged_at is None else f"at step {run.diverged_at}",
    }
