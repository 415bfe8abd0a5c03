"""The trainer's block as chains of stages: against float64, and through the kernels."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fp8dist
from fp8dist_train.architecture import Architecture
from fp8dist_train.model import Block
from fp8dist_train.model.rope import rotation_table
from tests.ranks import run_on_ranks

from ..helpers import RECIPES, assert_close, error, run, saved_for_backward
from ..triton_tools import interpret, needs_triton, reference

# No size is a power of two or a multiple of a block.
SHAPE = Architecture(dim=144, n_heads=6, n_kv_heads=2, head_dim=24, ffn_dim=208)
TOKENS = (2, 37)


def block(shape=SHAPE, lean=True, **options):
    torch.manual_seed(0)
    model = Block(shape, save_swiglu_in_fp8=lean, **options)
    for norm in (model.attention.norm, model.feed_forward.norm):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
    return model


def by_hand(model, x, table):
    """The same block from PyTorch's functions."""
    a, f = model.attention, model.feed_forward
    qkv = F.linear(F.rms_norm(x, x.shape[-1:], a.norm.weight, a.norm.eps), a.qkv.weight, a.qkv.bias)
    heads = qkv.unflatten(-1, (-1, a.group + 2, a.head_dim))
    turned = torch.complex(*heads.chunk(2, -1)) * torch.complex(*table)[:, None, None]
    turned = torch.cat([turned.real, turned.imag], -1)
    q, k, v = (
        t.transpose(1, 2) for t in (turned[..., :-2, :].flatten(2, 3), turned[..., -2, :], heads[..., -1, :])
    )
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), a.out.weight)
    pairs = F.linear(F.rms_norm(x, x.shape[-1:], f.norm.weight, f.norm.eps), f.gate_up.weight)
    return x + F.linear(F.silu(pairs[..., 0::2]) * pairs[..., 1::2], f.down.weight)


def step(model, shape=SHAPE, tokens=TOKENS, call=None):
    """The second step, when delayed scaling has a history."""
    like = model.attention.norm.weight
    x = torch.randn(*tokens, shape.dim, generator=torch.Generator().manual_seed(2)).to(like)
    table = rotation_table(shape, tokens[1], like.device).to(like)
    return [run(model, x, call=lambda x: (model if call is None else call)(x, table)) for _ in range(2)][-1]


def exact(model, shape=SHAPE, tokens=TOKENS):
    model = copy.deepcopy(model).double()
    return step(model, shape, tokens, lambda x, table: by_hand(model, x, table))


def kernels_and_definitions(recipe, lean, dtype, shape=SHAPE, tokens=TOKENS, device="cpu"):
    def converted_step():
        model = block(shape, lean).to(device, dtype)
        return step(fp8dist.convert(model, recipe) if recipe else model, shape, tokens)

    actual = converted_step()
    with reference():
        return {name: error(actual[name], value) for name, value in converted_step().items()}


@needs_triton
@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("lean", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_kernels_follow_the_definitions(recipe, lean):
    errors = interpret(kernels_and_definitions, recipe, lean, torch.float32)
    # exp and rsqrt differ in the last bit, which now and then tips an FP8 rounding.
    assert max(errors.values()) < (1e-2 if recipe else 1e-3 if lean else 1e-5), errors


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_against_float64(recipe):
    model = block(lean=bool(recipe))
    expected = exact(model)
    assert_close(
        step(fp8dist.convert(model, recipe) if recipe else model), expected, 0.15 if recipe else 1e-5
    )


LAYERS = ["attention.qkv", "attention.out", "feed_forward.gate_up", "feed_forward.down"]
OTHERS = ["attention.norm", "feed_forward.norm", "feed_forward.swiglu"]
SMALL = Architecture(dim=48, n_heads=4, n_kv_heads=2, ffn_dim=80, qkv_bias=True)
MIXED = [*RECIPES, fp8dist.Recipe(high_precision_weight_grad=True)]


@given(
    recipes=st.dictionaries(st.sampled_from(LAYERS), st.sampled_from(MIXED), min_size=1),
    hooked=st.sets(st.sampled_from([*LAYERS, *OTHERS, "attention", "feed_forward"]), max_size=3),
    frozen=st.sets(st.sampled_from(LAYERS + OTHERS)),
    lean=st.booleans(),
    checkpointing=st.sampled_from(["none", "feed_forward", "full"]),
)
def test_any_mixture_of_recipes_hooks_and_frozen_layers(recipes, hooked, frozen, lean, checkpointing):
    model, fired = block(SMALL, lean, activation_checkpointing=checkpointing), set()
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    expected = exact(model, SMALL)
    for name in hooked:
        model.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: fired.add(name))
    assert_close(step(fp8dist.convert(model, recipes), SMALL), expected, 0.15)
    assert fired == hooked


def only_one_layer_trains(name, recipes):
    model = block().requires_grad_(False)
    model.get_submodule(name).requires_grad_()
    x, table = torch.randn(*TOKENS, 144), rotation_table(SHAPE, TOKENS[1], torch.device("cpu"))
    unconverted = copy.deepcopy(model).double()
    (expected,) = torch.autograd.grad(
        by_hand(unconverted, x.double(), table.double()).square().sum(),
        unconverted.get_submodule(name).weight,
    )
    errors = []
    for input in (x, x.clone().requires_grad_()):
        loss = fp8dist.convert(model, recipes)(input, table).square().sum()
        errors.append(error(torch.autograd.grad(loss, model.get_submodule(name).weight)[0], expected))
    return max(errors)


@pytest.mark.parametrize("name", LAYERS + OTHERS[:2])
def test_a_layer_that_trains_alone_gets_its_gradient(name):
    assert only_one_layer_trains(name, "rowwise") < 0.15


@needs_triton
def test_a_blockwise_layer_after_a_frozen_rowwise_one():
    recipes = {"*.down": "blockwise", "*": "rowwise"}
    assert interpret(only_one_layer_trains, "feed_forward.down", recipes) < 0.15


@pytest.mark.parametrize("name", [*LAYERS, *OTHERS, "attention", "feed_forward"])
def test_a_wrapped_module_computes_what_it_did(name):
    model = fp8dist.convert(block())
    expected = step(model)
    model.set_submodule(name, checkpoint_wrapper(model.get_submodule(name)))
    actual = {key.replace("._checkpoint_wrapped_module", ""): value for key, value in step(model).items()}
    assert_close(actual, expected, 0.08)


def test_hooks_see_each_parts_own_output():
    model, outputs = fp8dist.convert(block()), {}
    x, table = torch.randn(*TOKENS, 144), rotation_table(SHAPE, TOKENS[1], torch.device("cpu"))
    expected = model(x, table)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: outputs.update({module: y})):
        model(x, table)
    assert outputs.keys() == set(model.modules())
    assert error(x + outputs[model.attention] + outputs[model.feed_forward], expected) < 1e-3


def test_small_gradients_of_queries_and_keys_keep_their_precision():
    model = block()
    with torch.no_grad():
        model.attention.qkv.weight *= 1e-3
    expected = exact(model)["attention.qkv.weight"].view(2, 5, -1)[:, :4]
    assert error(step(fp8dist.convert(model))["attention.qkv.weight"].view(2, 5, -1)[:, :4], expected) < 0.15


@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
def test_no_tokens(tokens):
    results = step(fp8dist.convert(block()), tokens=tokens)
    assert results["output"].shape == (*tokens, 144)
    assert not results["attention.qkv.weight"].any()


def each_part_its_own_unit():
    mesh = init_device_mesh("cpu", (2,))
    for names in (LAYERS, ["attention", "feed_forward"], OTHERS[:2]):
        model = fp8dist.convert(block())
        expected = step(model)
        for name in [*names, ""]:
            fully_shard(model.get_submodule(name), mesh=mesh)
        actual = {key: v.full_tensor() if isinstance(v, DTensor) else v for key, v in step(model).items()}
        assert_close(actual, expected, 0.08)


def test_under_fsdp_with_each_part_its_own_unit():
    run_on_ranks(2, each_part_its_own_unit)


@pytest.mark.parametrize("name", LAYERS)
def test_rows_of_zeros_in_a_weight_still_get_their_gradient(name):
    model = block()
    with torch.no_grad():
        model.get_submodule(name).weight[::3] = 0
    expected = exact(model)[f"{name}.weight"][::3]
    assert error(step(fp8dist.convert(model))[f"{name}.weight"][::3], expected) < 0.15


@pytest.mark.parametrize("recipe", ["rowwise", pytest.param("delayed", marks=pytest.mark.slow)])
def test_compiled_it_gives_the_eager_result_for_any_batch(recipe):
    eager, model = (fp8dist.convert(block(SMALL), recipe) for _ in range(2))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in (((3, 21), "default"), ((5, 7), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_close(step(model, SMALL, tokens, compiled), step(eager, SMALL, tokens), 1e-3)


def test_a_lean_block_saves_no_layers_input():
    model, x = fp8dist.convert(block().bfloat16()), torch.randn(*TOKENS, 144).bfloat16().requires_grad_()
    table = rotation_table(SHAPE, TOKENS[1], x.device).bfloat16()
    saved = saved_for_backward(lambda x: model(x, table), x)
    storages = {t.untyped_storage() for t in saved if t.dtype != torch.float32 and t is not table}
    # In bf16: the two norms' inputs; queries, keys and values; attention's output. In FP8: gate and up.
    assert sum(each.nbytes() for each in storages) == 2 * 37 * (2 * (2 * 144 + 240 + 144) + 2 * 208)


WIDE = Architecture(dim=1024, n_heads=16, n_kv_heads=4, ffn_dim=8448, qkv_bias=True)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize(("shape", "tokens"), [(SHAPE, TOKENS), (WIDE, (4, 512))], ids=["odd", "wide"])
def test_on_a_gpu_eager_and_compiled(recipe, shape, tokens):
    model = block(shape, bool(recipe)).to("cuda", torch.bfloat16)
    expected = exact(model, shape, tokens)
    eager, compiled = (fp8dist.convert(copy.deepcopy(model), recipe) if recipe else model for _ in range(2))
    actual = step(eager, shape, tokens)
    assert_close(actual, expected, 0.15 if recipe else 0.02)
    assert_close(step(compiled, shape, tokens, torch.compile(compiled, fullgraph=True)), actual, 0.01)


def with_and_without_rowwise_products(device, dtype):
    results, products = [], []
    for has_them in (True, False):
        with (
            mock.patch("fp8dist.gemm.matmul.has_slow_row_scales", return_value=not has_them),
            mock.patch("fp8dist.gemm.matmul.call_for", wraps=fp8dist.gemm.table.call_for) as calls,
        ):
            results.append(step(fp8dist.convert(block().to(device, dtype))))
        products.append(sum(call.args[0].tile == (None, None) for call in calls.call_args_list))
    return products, {name: error(results[1][name], value) for name, value in results[0].items()}


@needs_triton
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scales_applied_by_the_reader_give_the_same_bits(device):
    call = interpret if device == "cpu" else lambda function, *args: function(*args)
    products, errors = call(with_and_without_rowwise_products, device, torch.bfloat16)
    # In each of two steps: qkv, out and gate_up forward; down, gate_up and qkv backward.
    assert products == [0, 12]
    assert max(errors.values()) == 0, errors
