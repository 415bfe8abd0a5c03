"""A dry run: rank 0's real step, on fake tensors and a fake process group."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist

import fp8dist
from fp8dist.cast.hardware import as_on_h100

from ..config import Config
from ..model import LanguageModel
from ..optimizer import Optimizer
from ..run.build import build_model, distribute, optimizer_for
from ..run.capacity import check_can_be_built, format_bytes
from ..run.layout import Layout, choose_layout
from ..shards import local_values
from ..step import train_step
from ..torch_private import FakeTensorMode, init_fake_process_group
from .meter import Meter

# The first and the last micro-batch differ from the rest, so three stand for any number.
_MICRO_BATCHES_RUN = 3


@dataclass
class StepCost:
    """Of one rank."""

    weight_bytes: int
    optimizer_bytes: int
    peak_bytes: int
    """Of the worst step, which may be one that samples health."""
    ordinary_peak_bytes: int
    calls: Counter[str]
    bytes_sent: Counter[str]


def measure_step(
    config: Config, layout: Layout, ranks_per_node: int, mode: AbstractContextManager
) -> StepCost:
    """Runs a step on the CPU, in the process group that exists. Its tensors are made under `mode`."""
    device = torch.device("cpu")
    with mode:
        model = build_model(config, "cpu")  # to_empty cannot handle fake tensors.
    distribute(model, config, layout.build_mesh(device), device, ranks_per_node)  # A mesh needs real ones.
    with mode:
        return _measure(model, optimizer_for(model, config), config, layout)


def _measure(model: LanguageModel, optimizer: Optimizer, config: Config, layout: Layout) -> StepCost:
    state = [values for entry in optimizer.state.values() for values in entry.values()]
    weight_bytes, optimizer_bytes = (
        sum(local_values(tensor).nbytes for tensor in tensors) for tensors in (model.parameters(), state)
    )
    micro_batches = config.training.global_batch // layout.dp // layout.micro_batch
    run = min(micro_batches, _MICRO_BATCHES_RUN)
    tokens = torch.zeros(run * layout.micro_batch, config.training.seq_len + 1, dtype=torch.int64)

    meter = Meter()
    meter.track([list(model.parameters()), state])
    at_start: list[tuple[Counter, Counter]] = []
    counting = model.register_forward_pre_hook(
        lambda *_: at_start.append((meter.calls.copy(), meter.bytes_sent.copy())), prepend=True
    )
    with meter:
        train_step(model, optimizer, tokens, layout.micro_batch)
    for _ in range(micro_batches - run):
        meter.calls += at_start[2][0] - at_start[1][0]
        meter.bytes_sent += at_start[2][1] - at_start[1][1]
    counting.remove()

    ordinary_peak, calls, bytes_sent = meter.peak_bytes, meter.calls.copy(), meter.bytes_sent.copy()
    if config.samples_health(1):
        # From the second micro-batch on, the gradients are there as well.
        with meter, fp8dist.record_health(model):
            train_step(model, optimizer, tokens[: 2 * layout.micro_batch], layout.micro_batch)
    return StepCost(weight_bytes, optimizer_bytes, meter.peak_bytes, ordinary_peak, calls, bytes_sent)


def predict(config: Config, ranks: int, ranks_per_node: int) -> StepCost:
    """For H100s, unless the config asks for a CPU."""
    layout = choose_layout(config, ranks)
    on_gpu = config.training.device != "cpu"
    training = config.training.model_copy(update={"compile": False})
    if on_gpu and training.compute_dtype == "auto":
        training.compute_dtype = "bfloat16"
    config = config.model_copy(update={"training": training})
    fake_tensors = FakeTensorMode(allow_non_fake_inputs=True)
    init_fake_process_group(ranks)
    try:
        with as_on_h100() if on_gpu else nullcontext():
            return measure_step(config, layout, min(ranks, ranks_per_node), fake_tensors)
    finally:
        dist.destroy_process_group()


def report(config: Config, ranks: int, ranks_per_node: int) -> str:
    layout = choose_layout(config, ranks)
    check_can_be_built(config)
    without = config.model_copy(update={"float8": config.float8.model_copy(update={"recipe": "none"})})
    variants = {"no FP8": without} | ({config.float8.recipe: config} if config.float8.enabled else {})
    costs = [predict(variant, ranks, ranks_per_node) for variant in variants.values()]
    rows = {
        "Each rank, one step": list(variants),
        "weights": [format_bytes(cost.weight_bytes) for cost in costs],
        "optimizer state": [format_bytes(cost.optimizer_bytes) for cost in costs],
        "peak memory": [format_bytes(cost.peak_bytes) for cost in costs],
        "  with no health sample": [format_bytes(cost.ordinary_peak_bytes) for cost in costs],
    }
    for kind in sorted({kind for cost in costs for kind in cost.calls}):
        rows[f"{kind}: calls"] = [f"{cost.calls[kind]:,}" for cost in costs]
        rows[f"{kind}: sent"] = [format_bytes(cost.bytes_sent[kind]) for cost in costs]
    rows["sent in all"] = [format_bytes(cost.bytes_sent.total()) for cost in costs]
    parameters = sum(parameter.numel() for parameter in build_model(without).parameters())
    return "\n".join(
        [
            f"{parameters:,} parameters on {ranks} rank(s): {layout}, micro-batches of {layout.micro_batch}",
            "",
            *(f"{label:<24}" + "".join(f"{cell:>14}" for cell in cells) for label, cells in rows.items()),
            "",
            "Memory counts the tensors of the worst step, uncompiled.",
            "Leave room for the CUDA context, NCCL's buffers and the allocator's slack.",
        ]
    )
