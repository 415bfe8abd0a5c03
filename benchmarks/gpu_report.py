"""Turns the GPU benchmark's measurements into ratios. What was not measured is left out."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

from .contenders import FP8DIST, UNCONVERTED
from .gpu_jobs import OURS, OURS_WITHOUT_FP8


def summarize(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Speed-ups are above 1 where fp8dist is faster."""
    linears: dict[tuple[str, str], dict[tuple[int, ...], dict[str, float]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    steps: dict[str, dict[str, Any]] = defaultdict(dict)
    for result in results:
        if result["kind"] == "step":
            steps[f"step {result['mode']} {result['model']}"][result["setup"]] = result
        else:
            for shape, seconds in zip(result["shapes"], result["seconds"], strict=True):
                linears[result["kind"], result["mode"]][tuple(shape)][result["contender"]] = seconds

    summary: dict[str, Any] = {}
    for (kind, mode), shapes in linears.items():
        for ours in FP8DIST:
            if kind == "square":
                summary |= _where_fp8_pays(f"square {mode}: {ours}", _speed_ups(shapes, ours, UNCONVERTED))
                continue
            for other in (ours.replace("fp8dist", "torchao"), UNCONVERTED):
                if ratios := list(_speed_ups(shapes, ours, other).values()):
                    summary[f"linear {mode}: {ours} over {other}"] = {
                        "geometric_mean": geometric_mean(ratios),
                        "worst": min(ratios),
                        "shapes": len(ratios),
                    }
    for name, setups in steps.items():
        summary[name] = _step_ratios(setups)
    return summary


def _speed_ups(
    shapes: dict[tuple[int, ...], dict[str, float]], ours: str, other: str
) -> dict[tuple[int, ...], float]:
    return {
        shape: times[other] / times[ours] for shape, times in shapes.items() if {ours, other} <= set(times)
    }


def _where_fp8_pays(name: str, speed_ups: dict[tuple[int, ...], float]) -> dict[str, Any]:
    """`min_features` is the narrowest width from which every wider layer gains, or None."""
    table = {}
    for tokens in sorted({shape[0] for shape in speed_ups}):
        by_width = {shape[1]: ratio for shape, ratio in speed_ups.items() if shape[0] == tokens}
        widest_loss = max((width for width, ratio in by_width.items() if ratio <= 1), default=0)
        table[f"{name}, {tokens} tokens"] = {
            **{f"width {width}": ratio for width, ratio in by_width.items()},
            "min_features": min((width for width in by_width if width > widest_loss), default=None),
        }
    return table


def _step_ratios(setups: dict[str, Any]) -> dict[str, Any]:
    """Each rival is the best of its measured set-ups, for speed and for memory apart."""
    figures: dict[str, Any] = {}
    for name, result in setups.items():
        peak = f", {result['peak_bytes'] / 1e9:.1f} GB" if result["peak_bytes"] else ""
        figures[name] = f"{result['tokens_per_second']:,.0f} tokens/s{peak}"
    if (ours := setups.get(str(OURS))) is None:
        return figures

    for rival, library, model in (
        ("torchao", "torchao", ""),
        ("torchao in the plain model", "torchao", "plain model"),
        ("bf16 in the plain model", UNCONVERTED, "plain model"),
    ):
        entries = [result for name, result in setups.items() if name.startswith(library) and model in name]
        if not entries:
            continue
        fastest = min(entries, key=lambda result: result["seconds"])
        figures[f"speed-up over {rival}"] = fastest["seconds"] / ours["seconds"]
        figures[f"fastest of {rival}"] = f"{fastest['setup']} (of {len(entries)} measured)"
        if ours["peak_bytes"]:
            smallest = min(entries, key=lambda result: result["peak_bytes"])
            figures[f"peak memory as a share of {rival}"] = ours["peak_bytes"] / smallest["peak_bytes"]
            figures[f"smallest of {rival}"] = smallest["setup"]
    if unconverted := setups.get(str(OURS_WITHOUT_FP8)):
        figures["speed-up over bf16 in the fused model"] = unconverted["seconds"] / ours["seconds"]
    return figures
