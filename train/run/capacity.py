"""Refuses a job that cannot fit, by arithmetic alone. Each need is a lower bound."""

import torch

from ..config import Config
from ..errors import UserError
from ..optimizer import WEIGHT_DTYPES
from .build import compute_dtype
from .environment import memory_bytes
from .job import ranks_on_this_node
from .layout import Layout

# Building a model takes time for each layer, however narrow, even with no memory behind it.
MOST_LAYERS = 1024
MOST_PARAMETERS = 10**13


def check_fits(config: Config, layout: Layout, device: torch.device) -> None:
    shards, on_node = layout.dp_shard * layout.tp, ranks_on_this_node()
    weights = config.model.parameter_count * WEIGHT_DTYPES[config.optimizer.name].itemsize // shards
    state = 3 * weights  # With the optimizer's two moments.
    step = state + max(weights, _activation_bytes(config, layout, device))  # Gradients replace activations.
    checkpoint = state * min(on_node, shards)  # Only one replica copies its state.
    batch = 8 * config.training.seq_len * config.training.global_batch // layout.dp

    def require(needed: int, memory: torch.device, place: str) -> None:
        if needed > (limit := memory_bytes(memory)):
            raise UserError(
                f"Training {config.model.parameter_count:,} parameters on {layout.ranks} rank(s) needs at "
                f"least {format_bytes(needed)} of memory {place}, and the limit is {format_bytes(limit)}.\n"
                "Use more GPUs or nodes, or a smaller model or batch. `fp8dist plan` predicts the peak."
            )

    if device.type == "cuda":
        require(step, device, "on each GPU")
        require(checkpoint + on_node * batch, torch.device("cpu"), "on this host, for a checkpoint's copy")
    else:
        require(on_node * batch + max(on_node * step, on_node * state + checkpoint), device, "on this host")
    check_can_be_built(config)


def _activation_bytes(config: Config, layout: Layout, device: torch.device) -> int:
    """Whatever is recomputed, backward keeps the input of each block."""
    values = layout.micro_batch * config.training.seq_len * config.model.dim * config.model.n_layers
    return values * compute_dtype(config, device).itemsize // layout.tp


def check_can_be_built(config: Config) -> None:
    """The limits that hold on any hardware, and so for a plan too."""
    if (layers := config.model.n_layers) > MOST_LAYERS:
        raise UserError(f"The model has {layers:,} layers, and the limit is {MOST_LAYERS:,}.")
    if (parameters := config.model.parameter_count) > MOST_PARAMETERS:
        raise UserError(f"The model has {parameters:,} parameters, and the limit is {MOST_PARAMETERS:,}.")


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.2f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
