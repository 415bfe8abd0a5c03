"""The numbers that a step produces, on their way from the device to the host."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ..shards import local_values


class Outcome:
    """Collective to create, and the same on all ranks. Only reading a number waits for the device."""

    def __init__(
        self, step: int, lr: float, loss: Tensor, grad_norm: Tensor, stop: bool, health: dict
    ) -> None:
        self.step, self.lr, self.health = step, lr, health
        summed = torch.stack([loss / dist.get_world_size(), torch.full_like(loss, stop)])
        dist.all_reduce(summed)
        self._numbers = torch.cat([summed, local_values(grad_norm).view(1)]).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if loss.is_cuda else None

    def _read(self, index: int) -> float:
        if self._copied:
            self._copied.synchronize()
        return self._numbers[index].item()

    @property
    def loss(self) -> float:
        return self._read(0)

    @property
    def stop_requested(self) -> bool:
        return self._read(1) > 0

    @property
    def grad_norm(self) -> float:
        return self._read(2)

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)
