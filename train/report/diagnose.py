"""Finds the layer in which a non-finite value first appears."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fp8dist
from fp8dist.cast.quantize import tile_amax
from fp8dist.recipe import WHOLE
from fp8dist.tensor import matrix_of

from ..batch import Batch
from ..model import LanguageModel
from ..shards import local_values
from ..step import compute_gradients


def first_fault(
    model: LanguageModel, batch: Batch, micro_batch: int, as_it_ran: AbstractContextManager
) -> str:
    """Collective. Runs the batch again, and leaves the model as it was.

    Watching the layers takes the compiler and the fusions across layers away, and any fault of theirs with
    them. So if that finds nothing, the batch runs once more with no hooks, under `as_it_ran` as the step did.
    """
    rerun = _Rerun(model, batch, micro_batch)
    if place := rerun.first_fault(rerun.watching_layers()):
        return f"it first appears in {place}"
    if place := rerun.first_fault(as_it_ran):
        return (
            f"it recurs in {place} when the step runs as it did, but not uncompiled and layer by layer: "
            "suspect the compiler (try training.compile = false) or a fused kernel"
        )
    return (
        "the batch was finite both layer by layer and run again as the step was: "
        "the norm overflowed, or the fault was transient"
    )


class _Rerun:
    def __init__(self, model: LanguageModel, batch: Batch, micro_batch: int) -> None:
        self.model, self.batch, self.micro_batch = model, batch, micro_batch
        self.parameters = dict(model.named_parameters())
        self.layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) or module in (model.embedding, model.norm, model.head)
        }
        # In the order in which a fault spreads: from the weights, forwards, and then backwards.
        self.places = [f"the weight {name}" for name in self.parameters]
        self.places += [f"the {side} of {name}" for name in self.layers for side in ("input", "output")]
        self.places += ["the loss", *(f"the gradient of {name}" for name in reversed(self.parameters))]
        self.position = {place: index for index, place in enumerate(self.places)}
        self.found = torch.zeros(len(self.places), dtype=torch.int32, device=batch.tokens.device)

    def first_fault(self, manner: AbstractContextManager) -> str | None:
        history = {name: values.clone() for name, values in fp8dist.history_state_dict(self.model).items()}
        with manner:
            self._look("the loss", compute_gradients(self.model, self.batch, self.micro_batch))
        for name, parameter in self.parameters.items():
            self._look(f"the weight {name}", parameter)
            if parameter.grad is not None:
                self._look(f"the gradient of {name}", parameter.grad)
        self.model.zero_grad()
        fp8dist.load_history_state_dict(self.model, history)

        dist.all_reduce(self.found, op=dist.ReduceOp.MAX)
        return self.places[int(self.found.argmax())] if self.found.any() else None

    @contextmanager
    def watching_layers(self) -> Iterator[None]:
        def watch(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            self._look(f"the input of {name}", inputs[0])
            self._look(f"the output of {name}", output)

        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for name, module in self.layers.items():
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
            yield

    @torch.no_grad()
    def _look(self, place: str, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            # On a GPU this copies nothing, so the diagnosis fits where the step did. NaN counts as inf.
            amax = tile_amax(matrix_of(local_values(tensor)), WHOLE)
            self.found[self.position[place]] |= amax.isinf().any()
