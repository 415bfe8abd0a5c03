"""Lists each launch of a compiled forward and backward pass, outside matrix products and attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .counting import Traffic
from .offline_inductor import Call, Compiled, Generated, Program

_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


class Launch(NamedTuple):
    side: str
    name: str
    bytes: int


class _Launches(Traffic):
    """Runs the implementation of each fp8dist operator, whose arguments do not show what it moves."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "fp8dist" and func.name() != "fp8dist::kernel":
            with self:
                return func.redispatch(_CUDA, *args, **(kwargs or {}))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, result))):
            self.found += self.bytes.items()
        self.bytes.clear()
        return result


def launches(compiled: Compiled) -> list[Launch]:
    """Those of the second step, when delayed scaling has a history."""
    sides = {"forward": compiled.forward, "backward": compiled.backward}
    for program in sides.values():
        _run(program)
    return [Launch(side, *found) for side, program in sides.items() for found in _run(program)]


def _run(program: Program) -> list[tuple[str, int]]:
    with torch.no_grad(), _Launches() as counter:
        for step in program.steps:
            match step:
                case Generated(name, size):
                    counter.found.append((f"generated {name}", size))
                case Call(operator, args, kwargs):
                    operator(*args, **kwargs)
    return counter.found
