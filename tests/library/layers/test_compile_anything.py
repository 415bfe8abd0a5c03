"""Whatever compiles before `convert` compiles after it, and gives the eager result."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fp8dist
from fp8dist import ops
from fp8dist.cast.hardware import as_on_h100

from ...ranks import run_on_ranks
from ..helpers import add_cast_hooks, assert_close, converted, mlp, run
from ..parallel.test_plans import line, plan
from ..triton_tools import needs_triton
from .test_second_derivatives import hessian, penalty

WIDTH = 144


class Loss(ops.CrossEntropyHead):
    def forward(self, x):
        return super().forward(x, (x[:, 1] > 0).long(), "sum")


def fused_layers():
    return nn.Sequential(ops.RMSNorm(WIDTH), nn.Linear(WIDTH, 64), ops.SwiGLU(True), nn.Linear(32, WIDTH))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 48}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    model.model.embed_tokens.requires_grad_(False)
    return model


MODELS = {
    "llama": lambda recipe: converted(llama(), recipe),
    "linear": lambda recipe: converted(nn.Linear(WIDTH, WIDTH), recipe),
    "hooks": lambda recipe: add_cast_hooks(converted(mlp(WIDTH), recipe)),
    "frozen": lambda recipe: fp8dist.freeze(converted(mlp(WIDTH), recipe)),
    "fused": lambda recipe: converted(fused_layers(), recipe),
    "swiglu": lambda recipe: ops.SwiGLU(save_fp8=True),
    "loss": lambda recipe: Loss(WIDTH, 50, 8, recipe),
}


def cases(quick, *slow):
    return [quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in slow)]


def build(name, recipe):
    torch.manual_seed(0)
    return MODELS[name](recipe)


def with_rows_selected(count):
    x = torch.randn(140, WIDTH)
    x[:, 0] = torch.arange(140) < count
    return x


def on_selected_rows(model):
    return lambda x: model(x[torch.where(x[:, 0] > 0)])


def assert_eager_results(name, recipe, wrap, inputs, backend="aot_eager", fullgraph=True):
    model, eager = build(name, recipe), build(name, recipe)
    compiled = torch.compile(wrap(model), backend=backend, fullgraph=fullgraph)
    for x in inputs:
        assert_close(run(model, x, call=compiled), run(eager, x, call=wrap(eager)), 2e-3)


@pytest.mark.parametrize(
    ("name", "recipe", "backend"),
    cases(
        ("linear", "rowwise", "aot_eager"),
        *(("linear", recipe, "inductor") for recipe in ("tensorwise", "blockwise")),
        ("hooks", "delayed", "aot_eager"),
        ("frozen", "rowwise", "aot_eager"),
        ("fused", "blockwise", "aot_eager"),
        ("loss", "rowwise", "aot_eager"),
    ),
)
def test_any_number_of_selected_rows(name, recipe, backend):
    assert_eager_results(name, recipe, on_selected_rows, map(with_rows_selected, (7, 0, 1, 130)), backend)


@needs_triton
@pytest.mark.parametrize(
    ("name", "recipe"),
    cases(("linear", "delayed"), ("linear", "blockwise"), ("fused", "rowwise"), ("fused", "tensorwise")),
)
def test_selected_rows_trace_for_hardware(name, recipe):
    def stop(graph, inputs):
        raise InterruptedError

    call = on_selected_rows(build(name, recipe).bfloat16())
    compiled = torch.compile(call, backend=aot_autograd(fw_compiler=stop), fullgraph=True)
    with as_on_h100(), pytest.raises(Exception, match="InterruptedError"):
        compiled(with_rows_selected(7).bfloat16().requires_grad_())


def checkpointed(model):
    return on_selected_rows(lambda x: checkpoint(model, x, use_reentrant=False))


def with_graph_breaks(layer):
    def call(x):
        x = layer.cast_input(x)
        torch._dynamo.graph_break()
        x = layer(x)
        torch._dynamo.graph_break()
        return layer.cast_gradient(x)

    return call


def in_a_branch(model):
    return lambda x: torch.cond(x[0, 0] > 0, model, torch.sin, (x,))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [checkpointed, with_graph_breaks, in_a_branch])
def test_control_flow(wrap):
    inputs = map(with_rows_selected, (7, 0))
    assert_eager_results("linear", "rowwise", wrap, inputs, fullgraph=wrap is not with_graph_breaks)


@pytest.mark.parametrize(
    ("name", "recipe", "strict"),
    cases(("linear", "rowwise", False), ("fused", "delayed", True), ("loss", "rowwise", False)),
)
def test_an_exported_program_trains_and_decomposes(name, recipe, strict):
    model, x = build(name, recipe), torch.randn(9, WIDTH)
    shapes = [{0: torch.export.Dim("rows", max=4096)}]
    program = torch.export.export(model, (torch.randn(5, WIDTH),), dynamic_shapes=shapes, strict=strict)
    expected = run(build(name, recipe), x)
    assert_close(run(program.module(), x), expected, 1e-5)
    torch.testing.assert_close(program.run_decompositions().module()(x), expected["output"])


@pytest.mark.parametrize(
    ("name", "backend"),
    cases(
        ("linear", "aot_eager"),
        ("linear", "eager"),
        ("linear", "inductor"),
        *((name, "aot_eager") for name in ("frozen", "swiglu", "loss")),
    ),
)
def test_a_second_derivative_raises(name, backend):
    model, x = build(name, "rowwise"), torch.randn(2, WIDTH, requires_grad=True)
    compiled = torch.compile(lambda x: model(x).tanh().sum(), backend=backend, fullgraph=True)
    for route in (hessian, penalty):
        with pytest.raises(RuntimeError, match="no second derivative"):
            route(compiled, x)
    compiled(x).backward(retain_graph=True)


class Logits(nn.Module):
    """Also for a plain `nn.Sequential`, which Dynamo would not enter from DDP."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if isinstance(self.model, nn.Sequential):
            return self.model(x)
        return self.model(inputs_embeds=x[None], use_cache=False).logits


def cut_at_each_bucket(name, recipe):
    model, eager, x = Logits(build(name, recipe)), Logits(build(name, recipe)), torch.randn(5, WIDTH)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(DistributedDataParallel(model, bucket_cap_mb=0.001), backend=counter)
    # Under DDP, the last layer saves its own input, and does not recompute it from SwiGLU's FP8 one.
    tolerance = 0.06 if name == "fused" else 2e-3
    with mock.patch("torch.distributed._DEFAULT_FIRST_BUCKET_BYTES", 1):
        for _ in range(2):
            assert_close(run(model, x, call=compiled), run(eager, x), tolerance)
    assert counter.frame_count > 1


@pytest.mark.parametrize(
    ("name", "recipe"), cases(("hooks", "delayed"), ("fused", "blockwise"), ("llama", "rowwise"))
)
def test_ddp_cuts_the_graph(name, recipe):
    run_on_ranks(1, cut_at_each_bucket, name, recipe)


def changed_before_backward():
    x = distribute_tensor(torch.randn(2, 8, 32), line(), [Shard(1)]).requires_grad_()
    # With the other backends, PyTorch misses the change in a plain model too.
    for model in (mlp(), converted(mlp())):
        output = torch.compile(parallelize_module(model, line(), plan()), backend="eager", fullgraph=True)(x)
        model[2].weight.grad = torch.ones_like(model[2].weight)
        torch.optim.SGD(model.parameters(), 1.0).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


@pytest.mark.slow
def test_a_step_before_backward_raises_under_a_plan():
    run_on_ranks(2, changed_before_backward)
