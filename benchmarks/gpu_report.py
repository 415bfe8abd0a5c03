"""Turns the GPU benchmark's measurements into ratios. What was not measured is left out."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

from .contenders import FP8DIST, UNCONVERTED
from .gpu_jobs import BF16, OURS, OURS_WITHOUT_FP8, PEER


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
            linears[result["kind"], result["mode"]][tuple(result["shape"])].update(result["seconds"])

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


def _step_ratios(setups: dict[str, Any]) -> dict[str, float]:
    ratios = {f"tokens/s, {name}": result["tokens_per_second"] for name, result in setups.items()}
    for label, field, top, bottom in (
        ("speed-up over torchao tensorwise", "seconds", PEER, OURS),
        ("speed-up over bf16", "seconds", BF16, OURS),
        ("of which the baseline could have", "seconds", BF16, OURS_WITHOUT_FP8),
        ("of which FP8 gives", "seconds", OURS_WITHOUT_FP8, OURS),
        ("peak memory as a share of torchao's", "peak_bytes", OURS, PEER),
        ("the same without FP8", "peak_bytes", OURS_WITHOUT_FP8, PEER),
    ):
        numerator, denominator = (setups.get(str(setup), {}).get(field) for setup in (top, bottom))
        if numerator and denominator:
            ratios[label] = numerator / denominator
    return ratios
