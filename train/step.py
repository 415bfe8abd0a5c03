"""One optimizer step. Nothing here waits for the device."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

import fp8dist

from .batch import Batch
from .shards import local_values


def next_token_loss(model: nn.Module, batch: Batch) -> Tensor:
    """The mean over the labels that count, or 0 if none does."""
    bounds = batch.bounds()
    loss = model(batch.tokens, batch.labels) if bounds is None else model(batch.tokens, batch.labels, bounds)
    return local_values(loss).where(batch.counted() > 0, 0)


@torch.no_grad()
def mean_loss(model: nn.Module, micro_batches: Iterable[Batch]) -> Tensor:
    """Over the counted labels of all ranks, each of which must bring as many micro-batches."""
    parts = [(next_token_loss(model, batch), batch.counted()) for batch in micro_batches]
    losses, counts = (torch.stack(column).double() for column in zip(*parts, strict=True))
    total, count = _summed_over_ranks(model, torch.stack([losses @ counts, counts.sum()]))
    return total / count


def compute_gradients(model: nn.Module, batch: Batch, micro_batch: int) -> Tensor:
    """Forward and backward over `batch`, `micro_batch` sequences at a time.

    Every counted label of every rank weighs the same. The ranks' results have the global loss as their mean.
    """
    if len(batch) % micro_batch:
        raise ValueError(f"{len(batch)} sequences do not split into micro-batches of {micro_batch}")

    micro_batches = batch.split(micro_batch)
    # Both accumulation and FSDP take plain means, so each pass is weighed against the average pass.
    passes = len(micro_batches) * (dist.get_world_size() if isinstance(model, FSDPModule) else 1)
    counted = _summed_over_ranks(model, batch.counted()).clamp(min=1)

    def loss_of(sequences: Batch) -> Tensor:
        is_first, is_last = sequences is micro_batches[0], sequences is micro_batches[-1]
        if isinstance(model, FSDPModule) and is_first != is_last:
            model.set_requires_all_reduce(is_last)  # Replicas, often on other nodes, are summed once a step.
        loss = next_token_loss(model, sequences) * (sequences.counted() * passes / counted)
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


def _summed_over_ranks(model: nn.Module, values: Tensor) -> Tensor:
    """On several ranks the trainer always applies FSDP. Tensor-parallel ranks repeat each other's values."""
    if isinstance(model, FSDPModule):
        dist.all_reduce(values)
    return values
