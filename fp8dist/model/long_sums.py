"""Keeps a long sum of 16-bit gradients accurate."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .._torch import fsdp


class SumsAside:
    """Moves 16-bit gradients into fp32 sums, from wherever backward adds them up."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.sums = model, dict[tuple[Any, str], tuple[Tensor, torch.dtype]]()

    def _places(self) -> list[Any]:
        places: list[Any] = [(parameter, "grad") for parameter in self.model.parameters()]
        for unit in self.model.modules():
            for sharded in fsdp.sharded_parameters(unit) if isinstance(unit, FSDPModule) else ():
                places += [(sharded.parameter, "grad"), *sharded.pending_gradients()]
        return list(dict.fromkeys(places))

    def take(self) -> None:
        for place in self._places():
            if (grad := getattr(*place)) is not None and grad.itemsize == 2 and not grad.is_sparse:
                self.sums[place] = (
                    self.sums[place][0].add_(grad) if place in self.sums else grad.float(),
                    grad.dtype,
                )
                grad.zero_()

    def put_back(self) -> None:
        if self.sums:
            self._places()  # For its wait.
        while self.sums:
            place, (total, dtype) = self.sums.popitem()
            if (grad := getattr(*place)) is None:
                setattr(*place, total.to(dtype))
            else:
                grad.copy_(total.add_(grad))
