"""Lets a compiled graph call the kernels that eager mode calls.

Around a user's own layers a compiler gets plain operations, which it can fuse. Inside `own_kernels` it gets
one operator for each launch, so every byte that a launch moves is an input or an output of the graph's node.
"""

import functools
import json
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._torch.internals import compiled_backward_creates_graph, has_no_data, is_being_traced
from .operands import stored
from .records import from_json, name_of, named, put_tensors, take_tensors, to_json

Function = TypeVar("Function", bound=Callable[..., Any])

NO_SECOND_DERIVATIVE = "fp8dist's layers have no second derivative: backward cannot take create_graph=True"


class _State(threading.local):
    uses_own_kernels = False
    is_in_operator = False
    after: Tensor | None = None
    result_outline: Any = None


_state = _State()


class _Setting:
    """A class, as every eager pass enters a few, and `contextmanager` takes several times as long."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def __enter__(self) -> None:
        self.earlier = getattr(_state, self.name)
        setattr(_state, self.name, self.value)

    def __exit__(self, *_: object) -> None:
        setattr(_state, self.name, self.earlier)


def own_kernels() -> _Setting:
    return _Setting("uses_own_kernels", True)


def launching_after(awaited: Tensor | None) -> _Setting:
    """A compiler cannot move this block's operators before the one that makes `awaited`, in backward.

    They also refuse `create_graph`, as a compiled graph does only if it saved its input in high precision.
    """
    return _Setting("after", awaited)


def is_left_to_compiler(tensor: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return True
    return is_being_traced(tensor) and not (_state.uses_own_kernels or _state.is_in_operator)


def graph_node(function: Function) -> Function:
    """A call of this module-level function is one node to Dynamo, whose only inputs are tensors.

    A record would be a node of its own, and DDP could cut the graph between it and its use.
    """
    name = name_of(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function(*args)
        tensors: list[Tensor] = []
        return _node(name, to_json(args, tensors), *tensors)

    return cast(Function, call)


@torch.compiler.allow_in_graph
def _node(name: str, arguments: Any, *tensors: Tensor) -> Any:
    if not torch.compiler.is_exporting():
        return named(name).__wrapped__(*put_tensors(from_json(arguments), tensors))
    # Export would inline our autograd functions' forward, and differentiate the rounding.
    results = torch.ops.fp8dist.layer(json.dumps([name, arguments], default=_specialised), tensors)
    return put_tensors(_state.result_outline, results)


def _run_layer(spec: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    function, outline = _parse(spec)
    _state.result_outline = take_tensors(function(*put_tensors(outline, tensors)), results := list[Tensor]())
    return results


def opaque(function: Function, has_state: bool = False) -> Function:
    """Inside `own_kernels`, a call of this module-level function is one node to a compiler.

    Arguments and results are tensors, constants and tuples of these. It must run on fake tensors too.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not _state.uses_own_kernels or _state.is_in_operator or not is_being_traced(stored(args)):
            return function(*args)
        tensors: list[Tensor] = []
        spec = json.dumps([name_of(function), to_json(args, tensors)], default=_specialised)
        results = (_launch_with_state if has_state else _launch)(spec, tensors, _state.after)
        return put_tensors(_state.result_outline, results)

    return cast(Function, call)


def _specialised(setting: torch.SymInt | torch.SymFloat) -> float:
    return int(setting) if isinstance(setting, torch.SymInt) else float(setting)


def run_call(spec: str, tensors: Sequence[Tensor], after: Tensor | None) -> list[Tensor]:
    if after is not None and compiled_backward_creates_graph() and not has_no_data(after):
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    function, outline = _parse(spec)
    results: list[Tensor] = []
    with _Setting("is_in_operator", True):
        _state.result_outline = take_tensors(function(*put_tensors(outline, tensors)), results)
    # An operator's results have memory of their own, and the strides that tracing saw.
    taken = {tensor.untyped_storage() for tensor in tensors}
    for index, result in enumerate(results):
        is_taken = result.untyped_storage() in taken
        results[index] = (
            result.clone(memory_format=torch.contiguous_format) if is_taken else result.contiguous()
        )
        taken.add(result.untyped_storage())
    return results


@functools.cache
def _parse(spec: str) -> tuple[Callable[..., Any], Any]:
    name, arguments = json.loads(spec)
    return named(name).__wrapped__, from_json(arguments)


_launch = torch.library.custom_op("fp8dist::launch", run_call, mutates_args=())
_launch_with_state = torch.library.custom_op(
    "fp8dist::launch_with_state", run_call, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_launch.register_fake(run_call)
_launch_with_state.register_fake(run_call)
torch.library.define("fp8dist::layer", "(str spec, Tensor[] tensors) -> Tensor[]")
torch.library.impl("fp8dist::layer", "CompositeImplicitAutograd", _run_layer)
