"""Finds the layer in which a non-finite value first appears."""

from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fp8dist

from .model import Llama
from .shards import local_values
from .step import compute_gradients


def first_fault(model: Llama, tokens: Tensor, micro_batch: int) -> str:
    """Collective. Runs the batch again, uncompiled and watched, and leaves the model as it was."""
    parameters = dict(model.named_parameters())
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or module in (model.embedding, model.norm, model.head)
    }
    # In the order in which a fault spreads: from the weights, forwards, and then backwards.
    places = [f"the weight {name}" for name in parameters]
    places += [f"the {side} of {name}" for name in layers for side in ("input", "output")]
    places += [f"the gradient of {name}" for name in reversed(parameters)]
    found = torch.zeros(len(places), dtype=torch.int32, device=tokens.device)
    position = {place: index for index, place in enumerate(places)}

    @torch.no_grad()
    def look(place: str, tensor: Tensor) -> None:
        values = local_values(tensor)
        if isinstance(values, fp8dist.Float8Tensor):
            values = values.dequantize()
        found[position[place]] |= ~values.isfinite().all()

    def watch(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        look(f"the input of {name}", inputs[0])
        look(f"the output of {name}", output)

    history = {name: values.clone() for name, values in fp8dist.history_state_dict(model).items()}
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for name, module in layers.items():
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        compute_gradients(model, tokens, micro_batch)
    for name, parameter in parameters.items():
        look(f"the weight {name}", parameter)
        if parameter.grad is not None:
            look(f"the gradient of {name}", parameter.grad)
    model.zero_grad()
    fp8dist.load_history_state_dict(model, history)

    dist.all_reduce(found, op=dist.ReduceOp.MAX)
    if not found.any():
        return "a second pass found every layer finite: the norm overflowed, or the fault was transient"
    return f"it first appears in {places[int(found.argmax())]}"
