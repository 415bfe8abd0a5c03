"""Inductor's CUDA code for a module, with no GPU. It needs a CUDA build of torch.

The module is traced on meta tensors. Its graphs are moved to fake CUDA tensors, and lowered against an
H100's device properties.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, debug, scheduler
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _triton

from .counting import held_bytes

_H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    gcnArchName="",
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)

# Converting a model with torchao replaces these for the whole process.
_UNPATCHED = {name: vars(TritonOverrides)[name] for name in ("minimum", "maximum")}


class Graph(NamedTuple):
    """A forward or backward pass, with the arguments that it was called with."""

    module: fx.GraphModule
    arguments: tuple[Any, ...]


class Generated(NamedTuple):
    """A kernel that Inductor wrote. Each buffer that it reads or writes counts once."""

    name: str
    bytes: int


class Call(NamedTuple):
    """An operator that Inductor calls as it is. CUDA tensors among the arguments are meta tensors here."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Program(NamedTuple):
    code: str
    steps: list[Generated | Call]


class Compiled(NamedTuple):
    forward: Program
    backward: Program
    saved_bytes: int
    """What forward keeps for backward, apart from its own inputs."""


# With more threads, Inductor hands each kernel to a pool of compilers, which can stall the exit.
@config.patch(compile_threads=1)
def compile_for_h100(module: nn.Module, step: Callable[[], object]) -> Compiled:
    """`step` runs forward and backward through `module`, once, on meta tensors."""
    forward, backward = _trace(module, step)
    inputs, kept = (graph.module.graph.find_nodes(op="placeholder") for graph in (forward, backward))
    names = {node.name for node in kept}
    saved = [node for node in _outputs(forward.module) if node is not None and node.name in names]
    saved_bytes = held_bytes(_tensors(saved), apart_from=_tensors(inputs))
    return Compiled(_lower(forward, is_backward=False), _lower(backward, is_backward=True), saved_bytes)


def _trace(module: nn.Module, step: Callable[[], object]) -> list[Graph]:
    graphs = []

    def record(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        def run(*arguments: Any) -> list[Any]:
            graphs.append(Graph(graph, arguments))
            return fx.node.map_arg(list(_outputs(graph)), _stand_ins(graphs[-1]).__getitem__)

        return make_boxed_func(run)

    def flash(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, **_: Any) -> Tensor:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal)[0]

    backend = aot_autograd(
        fw_compiler=record,
        bw_compiler=record,
        decompositions=select_decomp_table(),
        partition_fn=compile_fx.partition_fn,
    )
    torch.compiler.reset()
    module.compile(backend=backend, dynamic=False, fullgraph=True)
    # Constant folding would drop all work on meta tensors, and the meta device has no fused attention.
    with (
        config.patch(joint_graph_constant_folding=False),
        mock.patch.object(F, "scaled_dot_product_attention", flash),
    ):
        step()
    return graphs


def _lower(graph: Graph, is_backward: bool) -> Program:
    module, cuda, mode = graph.module, torch.device("cuda", 0), FakeTensorMode(shape_env=ShapeEnv())

    def moved(argument: Any) -> Any:
        return cuda if argument == torch.device("meta") else argument

    with mode:
        inputs = [_like(node.meta["val"], cuda) for node in module.graph.find_nodes(op="placeholder")]
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
        node.meta.pop("val", None)
        node.meta.pop("tensor_meta", None)
    module.recompile()
    with config.patch({"triton.autotune_at_compile_time": False}), V.set_fake_mode(mode), torch.no_grad():
        compile_fx.view_to_reshape(module)
        compile_fx.fake_tensor_prop(module, inputs)
        with _an_h100(), mock.patch.multiple(TritonOverrides, **_UNPATCHED):
            compile_fx._recursive_post_grad_passes(module, is_inference=False)
            lowering = GraphLowering(module, inputs, mode.shape_env, is_backward=is_backward)
            with V.set_graph_handler(lowering), V.set_debug_handler(debug.DebugContext()):
                lowering.run(*inputs)
                code = lowering.codegen()[0].value
                stand_ins = _stand_ins(graph)
                steps = [_step(node, stand_ins) for node in lowering.scheduler.nodes]
    return Program(code, [step for step in steps if step is not None])


def _step(node: Any, stand_ins: dict[fx.Node, Any]) -> Generated | Call | None:
    # Picking one of an operator's results and reserving a buffer are nodes too, but launch nothing.
    if not node.is_extern():
        size = node.get_read_write_buffers_sizes()
        return Generated(node.get_name(), size) if size else None
    if type(node.node).__name__ == "MultiOutput":
        return None
    call = node.node.fx_node
    return Call(call.target, *fx.node.map_arg((call.args, call.kwargs), stand_ins.__getitem__))


def _stand_ins(graph: Graph) -> dict[fx.Node, Any]:
    """Meta tensors for the nodes' values. Inputs on the CPU, such as a history's handle, stay real."""
    nodes = graph.module.graph
    values = {node: _like(node.meta.get("val"), torch.device("meta")) for node in nodes.nodes}
    given = zip(nodes.find_nodes(op="placeholder"), graph.arguments, strict=True)
    return values | {node: value for node, value in given if isinstance(value, Tensor) and value.is_cpu}


def _like(value: Any, device: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    device = value.device if value.device.type == "cpu" else device
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)


def _outputs(module: fx.GraphModule) -> list[Any]:
    return module.graph.output_node().args[0]


def _tensors(nodes: list[fx.Node]) -> list[Tensor]:
    return [node.meta["val"] for node in nodes if isinstance(node.meta["val"], Tensor)]


@contextlib.contextmanager
def _an_h100() -> Iterator[None]:
    interfaces = (torch.cuda, CudaInterface, CudaInterface.Worker)
    answers = [
        *((owner, "get_device_properties", _H100) for owner in interfaces),
        *((owner, "current_device", 0) for owner in interfaces),
        (torch.cuda, "get_device_capability", (9, 0)),
        (torch.cuda, "get_device_name", _H100.name),
        (CudaInterface, "get_compute_capability", 90),
        (scheduler, "has_triton", True),
        (_triton, "triton_hash_with_backend", "offline"),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, answer in answers:
            patches.enter_context(mock.patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        yield
