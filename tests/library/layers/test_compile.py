from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.compile_fx import compile_fx
from torch.utils.checkpoint import checkpoint

import fp8dist
from benchmarks.cuda_path import _modelled_products
from fp8dist.recipe import E4M3

from ..helpers import RECIPES, add_cast_hooks, assert_close, converted, each_recipe, mlp, run
from .test_compile_anything import on_selected_rows, with_rows_selected

# Inductor's C++ compiler takes a while, so only the default recipe goes through it in a quick run.
recipes_and_backends = pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        pytest.param(r, b, marks=pytest.mark.slow if b == "inductor" and r != "rowwise" else ())
        for r in RECIPES
        for b in ("eager", "aot_eager", "inductor")
    ],
)


def compare_steps(eager, model, backend, shapes, wrap=lambda m: m, tolerance=1e-5, device="cpu", **options):
    """Returns the number of compilations."""
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(wrap(model), backend=counter, fullgraph=True, **options)
    for step, shape in enumerate(shapes):
        x = torch.randn(shape, device=device) * 5**step
        assert_close(run(model, x, call=compiled), run(eager, x), tolerance)
    assert_close(fp8dist.history_state_dict(model), fp8dist.history_state_dict(eager), tolerance)
    return counter.frame_count


@recipes_and_backends
def test_three_steps_with_hooks_compile_once(recipe, backend):
    eager, model = converted(mlp(), recipe), converted(mlp(), recipe)
    for each in (eager, model):
        each[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        each[2].register_forward_hook(lambda module, args, output: output + 1)
    assert compare_steps(eager, model, backend, [(2, 10, 32)] * 3) == 1


@recipes_and_backends
def test_dynamic_shapes_compile_once(recipe, backend):
    linear = nn.Linear(200, 150)
    eager, model = converted(linear, recipe), converted(linear, recipe)
    assert (
        compare_steps(eager, model, backend, [(3, 70, 200), (5, 33, 200), (2, 128, 200)], dynamic=True) == 1
    )


@recipes_and_backends
def test_casts_in_hooks_give_the_built_in_result(recipe, backend):
    eager, model = converted(mlp(), recipe), add_cast_hooks(converted(mlp(), recipe))
    assert compare_steps(eager, model, backend, [(2, 10, 32)] * 3, tolerance=1e-4) == 1


@each_recipe
def test_a_gradient_cast_outside_the_compiled_graph(recipe):
    layer, x = fp8dist.Float8Linear(32, 24, recipe=recipe).eval(), torch.randn(20, 32)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(run(layer, x, call=lambda x: layer.cast_gradient(compiled(x))), run(layer, x), 1e-4)


@each_recipe
def test_hooks_compiled_apart_from_their_layer(recipe):
    eager, layer = (converted(mlp(), recipe)[0] for _ in range(2))
    add_cast_hooks(layer).compile(backend="aot_eager")
    x = torch.randn(20, 32)
    assert_close(run(layer, x), run(eager, x), 1e-4)


@each_recipe
def test_checkpointing_inside_the_graph(recipe):
    def wrap(model):
        return lambda x: checkpoint(model, x, use_reentrant=False)

    assert (
        compare_steps(converted(mlp(), recipe), converted(mlp(), recipe), "aot_eager", [(20, 32)] * 3, wrap)
        == 1
    )


@each_recipe
def test_layers_share_one_graph(recipe):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda layer, x: layer(x), backend=counter, fullgraph=True)
    layers = [fp8dist.Float8Linear(8, 8, recipe=recipe) for _ in range(3)]
    for index, layer in enumerate(layers):
        compiled(layer, torch.full((2, 8), 2.0**index)).sum().backward()
    assert counter.frame_count == 1
    if recipe == "delayed":
        assert [fp8dist.history_state_dict(layer)["amax_history"][0, 0] for layer in layers] == [1, 2, 4]


@each_recipe
def test_autocast_and_inference_mode(recipe):
    model, x = converted(mlp(), recipe).eval(), torch.randn(20, 32)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(run(model, x, call=compiled), run(model, x), 1e-5)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize(
    ("recipe", "backend", "selected"),
    [
        *((r, "aot_eager", None) for r in RECIPES),
        pytest.param("rowwise", "inductor", None, marks=pytest.mark.slow),
        pytest.param("rowwise", "aot_eager", (0, 1, 7), marks=pytest.mark.slow),
    ],
)
def test_the_graph_for_hardware_gives_the_eager_bits(recipe, backend, selected):
    """Weights, the narrow gradient and every transposition go through operators, the rest does not."""
    layers = nn.Sequential(nn.Linear(144, 272, bias=False), nn.ReLU(), nn.Linear(272, 48, bias=False))
    eager, model = (converted(layers, recipe).bfloat16() for _ in range(2))
    x, products = torch.randn(3, 50, 144, dtype=torch.bfloat16), Counter()
    with (
        mock.patch("fp8dist.gemm.table.architecture", return_value="hopper"),
        mock.patch("fp8dist.layers.passes.why_emulated", return_value=None),
        _modelled_products(products, hopper_cublas=True),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        wrap = on_selected_rows if selected else lambda module: module
        compiled = torch.compile(wrap(model), backend=backend, fullgraph=True)
        for each in [with_rows_selected(count).bfloat16() for count in selected] if selected else [x]:
            assert_close(run(model, each, call=compiled), run(eager, each, call=wrap(eager)), 0)
    assert products.total() == (24 if selected else 12)


@pytest.mark.gpu
@each_recipe
def test_inductor_on_a_gpu(recipe):
    linear = nn.Linear(512, 384, device="cuda")
    eager, model = converted(linear, recipe), converted(linear, recipe)
    assert compare_steps(eager, model, "inductor", [(2, 100, 512)] * 3, tolerance=5e-3, device="cuda") == 1


@each_recipe
def test_inductor_keeps_neither_a_weight_nor_what_is_saved_in_fp8(recipe):
    """On the hardware path, with weights as FSDP gathers them. Only the partitioner runs."""
    tokens, kept = 1000, []
    layers = [fp8dist.ops.RMSNorm(512), nn.Linear(512, 3072), fp8dist.ops.SwiGLU(True), nn.Linear(1536, 512)]
    model = fp8dist.convert(nn.Sequential(*layers), recipe).bfloat16()
    for layer in model[1::2]:
        layer.weight = nn.Parameter(fp8dist.to_float8(layer.weight.detach(), layer.recipe.weight))

    def record(graph, inputs, **options):
        for node in graph.graph.output_node().args[0][1:]:
            while getattr(node.target, "is_view", False):
                node = node.args[0]
            if node.op != "placeholder":
                kept.append(node.meta["val"])
        raise InterruptedError

    compiled = torch.compile(model, backend=partial(compile_fx, inner_compile=record), fullgraph=True)
    with (
        mock.patch("fp8dist.gemm.table.architecture", return_value="hopper"),
        torch.compiler.config.patch(force_disable_caches=True),
        pytest.raises(Exception, match="InterruptedError"),
    ):
        compiled(torch.empty(tokens, 512, dtype=torch.bfloat16, requires_grad=True))
    large = [value for value in kept if value.numel() >= 512 * 1536]
    assert [(value.shape[0], value.dtype) for value in large if value.shape[-1] == 3072] == [(tokens, E4M3)]
    assert all(tokens in value.shape for value in large)
