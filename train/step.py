"""One optimizer step. Nothing here waits for the device."""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

import fp8dist

from .batch import Batch
from .shards import local_values


def next_token_loss(model: nn.Module, batch: Batch) -> Tensor:
    return local_values(model(batch.tokens, batch.labels))


def compute_gradients(model: nn.Module, batch: Batch, micro_batch: int) -> Tensor:
    """Forward and backward over `batch`, `micro_batch` sequences at a time. Returns this rank's loss."""
    if len(batch) % micro_batch:
        raise ValueError(f"{len(batch)} sequences do not split into micro-batches of {micro_batch}")

    micro_batches = batch.split(micro_batch)

    def loss_of(sequences: Batch) -> Tensor:
        is_first, is_last = sequences is micro_batches[0], sequences is micro_batches[-1]
        if isinstance(model, FSDPModule) and is_first != is_last:
            model.set_requires_all_reduce(is_last)  # Replicas, often on other nodes, are summed once a step.
        loss = next_token_loss(model, sequences)
        # A factor of exactly 1, or NaN: a non-finite loss always reaches the gradients and skips the update.
        return loss * (1 + 0 * loss.detach())

    return fp8dist.accumulate_gradients(model, micro_batches, loss_of)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Batch | Tensor, micro_batch: int
) -> Tensor:
    """Returns this rank's loss. The optimizer clips, and leaves the norm in `optimizer.grad_norm`.

    A tensor of `tokens` is [sequences, seq_len + 1].
    """
    batch = tokens if isinstance(tokens, Batch) else Batch.from_rows(tokens)
    loss = compute_gradients(model, batch, micro_batch)
    optimizer.step()
    optimizer.zero_grad()
    return loss
