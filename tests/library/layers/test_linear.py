"""One layer, against `nn.Linear` in float64."""

import copy
import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fp8dist
from fp8dist import Cast, Float8Linear, Recipe

from ..helpers import (
    RECIPES,
    assert_close,
    assert_within_fp8_error,
    converted,
    each_recipe,
    error,
    mlp,
    run,
    saved_for_backward,
)
from ..strategies import dtypes, matrices, sizes


@each_recipe
@pytest.mark.parametrize(
    "make_input",
    [
        lambda: torch.randn(1, 150),
        lambda: torch.randn(17, 150),
        lambda: torch.randn(150),
        lambda: torch.randn(2, 3, 50, 150),
        lambda: torch.randn(9, 4, 300)[1:, :, ::2],
        lambda: torch.randn(150, 20).t(),
        lambda: torch.randn(1, 150).expand(5, 150),
    ],
)
def test_any_input_that_linear_takes(recipe, make_input):
    linear = nn.Linear(150, 133)
    assert_within_fp8_error(converted(linear, recipe), linear, make_input())


@each_recipe
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("shape", [(0, 8, 4), (3, 0, 4), (3, 8, 0)])
def test_empty_matrices(recipe, shape):
    linear, x = nn.Linear(*shape[1:]), torch.randn(2, *shape[:2])
    torch.testing.assert_close(run(converted(linear, recipe), x), run(linear, x))


@given(st.sampled_from(RECIPES), matrices(dtypes=st.just(torch.float32)), sizes)
def test_the_error_is_bounded_by_the_rounding_of_the_operands(recipe, x, outputs):
    torch.manual_seed(0)
    linear = nn.Linear(x.shape[1], outputs, bias=False)
    linear.weight.data *= 1 / 64 if x.abs().max() > 1e30 else 1
    grad = torch.randn(len(x), outputs) / 1024
    actual = run(converted(linear, recipe), x, grad)
    x, w, grad = x.double(), linear.weight.double(), grad.double()
    for name, (a, b) in {"output": (x, w.t()), "input": (grad, w), "weight": (grad.t(), x)}.items():
        # Half a step of e5m2 and of e4m3, and what falls below fp32's or a scale's range.
        floor = 2**-15 * a.shape[1] * a.abs().max() * b.abs().max() + 1e-40
        assert ((actual[name] - a @ b).abs() <= 0.2 * a.abs() @ b.abs() + floor).all(), name


@each_recipe
@pytest.mark.parametrize(
    ("dtype", "input_size", "weight_size", "grad_size"),
    [
        (torch.float32, 3.4e38, 1e-3, 1e-3),
        (torch.float32, 1e-36, 1, 1),
        (torch.float32, 1, 1, 1e-36),
        (torch.float32, 1e-3, 1e-3, 1e36),
        (torch.float32, 1e-30, 1e30, 1),
        (torch.bfloat16, 3.38e38, 1e-3, 1e-3),
        (torch.bfloat16, 1e15, 1e-30, 1e15),
        (torch.float16, 65504, 1e-2, 1e-2),
        (torch.float16, 1e-4, 1, 1),
    ],
)
def test_magnitudes_at_the_ends_of_the_range(recipe, dtype, input_size, weight_size, grad_size):
    def sized(size, *shape):
        values = torch.randn(shape, dtype=torch.float64)
        return (values / values.abs().max() * size).to(dtype)

    linear = nn.Linear(64, 48, bias=False, dtype=dtype)
    linear.weight.data = sized(weight_size, 48, 64)
    layer, x, grad = converted(linear, recipe), sized(input_size, 40, 64), sized(grad_size, 40, 48)
    for _ in range(2):
        assert_within_fp8_error(layer, linear, x, grad)


@each_recipe
def test_zeros(recipe):
    linear = nn.Linear(32, 16)
    linear.weight.data[3] = 0
    layer, x = converted(linear, recipe), torch.randn(20, 32)
    zeros = torch.zeros(20, 32), torch.zeros(20, 16)
    torch.testing.assert_close(run(layer, *zeros), run(linear, *zeros), rtol=0, atol=0)
    x[5] = 0
    assert_within_fp8_error(layer, linear, x)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_finer_recipes_keep_small_tokens_and_small_units(recipe):
    linear, x, grad = nn.Linear(64, 48, bias=False), torch.randn(40, 64), torch.randn(40, 48)
    x[0] *= 1e-7
    grad[1] *= 1e-7
    grad[:, 2] *= 1e-7
    actual, expected = run(converted(linear, recipe), x, grad), run(linear, x, grad)
    for name, row in (("output", 0), ("input", 1), ("weight", 2)):
        assert error(actual[name][row], expected[name][row]) < 0.06


@each_recipe
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize(
    ("where", "shows_in"),
    [("x", ["output", "weight"]), ("w", ["output", "input"]), ("g", ["input", "weight"])],
)
def test_inf_and_nan_show_in_the_result(recipe, bad, where, shows_in):
    layer, x, grad = Float8Linear(128, 64, recipe=recipe), torch.randn(80, 128), torch.randn(80, 64)
    run(layer, x, grad)
    {"x": x, "w": layer.weight.data, "g": grad}[where][1, 2] = bad
    result = run(layer, x, grad)
    assert not any(result[name].isfinite().all() for name in shows_in)


@given(
    st.sampled_from(RECIPES),
    dtypes | st.just(torch.float64),
    st.sampled_from([None, torch.bfloat16, torch.half]),
)
def test_dtypes_are_those_of_linear(recipe, dtype, autocast):
    torch.manual_seed(0)
    linear, x = nn.Linear(32, 24, dtype=dtype), torch.randn(20, 32, dtype=dtype)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        actual, expected = run(converted(linear, recipe), x), run(linear, x)
    assert {k: v.dtype for k, v in actual.items()} == {k: v.dtype for k, v in expected.items()}
    assert_close(actual, expected, 0.09)


def test_inputs_that_linear_refuses():
    layer = Float8Linear(8, 4)
    with pytest.raises(RuntimeError, match=r"8 features, got shape \(2, 7\)"):
        layer(torch.randn(2, 7))
    with pytest.raises(RuntimeError, match="same dtype"):
        layer(torch.randn(2, 8, dtype=torch.bfloat16))


@each_recipe
def test_the_input_is_saved_at_one_byte_an_element_and_the_weight_not_at_all(recipe):
    layer, x = Float8Linear(256, 64, recipe=recipe), torch.randn(100, 256, requires_grad=True)
    saved = saved_for_backward(layer, x)
    assert sum(t.nbytes for t in saved if t.itemsize == 1) == x.numel()
    assert sum(t.nbytes for t in saved) < 1.05 * x.numel()


@each_recipe
def test_a_frozen_weight_gets_no_gradient_and_saves_no_input(recipe):
    layer, x = Float8Linear(256, 64, recipe=recipe), torch.randn(100, 256, requires_grad=True)
    expected = run(layer, x)
    layer.weight.requires_grad_(False)
    assert sum(t.numel() for t in saved_for_backward(layer, x)) <= 64
    with FlopCounterMode(display=False) as flops:
        actual = run(layer, x)
    assert flops.get_total_flops() == 2 * (2 * 100 * 256 * 64)
    assert "weight" not in actual
    assert error(actual["input"], expected["input"]) < 1e-4


@each_recipe
def test_the_bias_gradient_is_summed_in_high_precision(recipe):
    grad = torch.randn(5000, 8, dtype=torch.bfloat16)
    layer = Float8Linear(8, 8, dtype=torch.bfloat16, recipe=recipe)
    assert error(run(layer, torch.randn_like(grad), grad)["bias"], grad.double().sum(0)) < 2**-8


def test_the_output_can_be_changed_in_place():
    model, x = converted(mlp()), torch.randn(2, 5, 32)
    in_place = copy.deepcopy(model)
    model[1], in_place[1] = nn.ReLU(), nn.ReLU(inplace=True)
    assert_close(run(in_place, x), run(model, x), 0)


def train(model, call, between=lambda x: None):
    """Three steps on inputs that grow, so that a history matters."""
    torch.manual_seed(2)
    results = []
    for step in range(3):
        x = torch.randn(20, 32) * 3**step
        between(x)
        results.append(run(model, x, call=call) | fp8dist.history_state_dict(copy.deepcopy(model)))
    return results


@each_recipe
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_the_same_output_and_leaves_training_alone(recipe, mode):
    plain, interrupted = converted(mlp(), recipe), converted(mlp(), recipe)
    outputs = []

    def evaluate(x):
        with mode():
            interrupted(x * 100)
            outputs.append(interrupted(x))
        interrupted.eval()(x * 100)
        interrupted.train()

    expected = train(plain, plain)
    torch.testing.assert_close(train(interrupted, interrupted, evaluate), expected, rtol=0, atol=0)
    torch.testing.assert_close(outputs, [step["output"] for step in expected], rtol=0, atol=0)


@each_recipe
@pytest.mark.parametrize("kind", ["full", "reentrant", "selective"])
def test_activation_checkpointing_changes_nothing(recipe, kind):
    aten = torch.ops.aten
    kept = [aten.mm.default, aten.addmm.default, aten.amax.default, aten.abs.default, aten.max.default]
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)
    plain, recomputed = converted(mlp(), recipe), converted(mlp(), recipe)

    def twice_checkpointed(x):
        return checkpoint(recomputed, checkpoint(recomputed, x, **options), **options)

    expected = train(plain, lambda x: plain(plain(x)))
    torch.testing.assert_close(train(recomputed, twice_checkpointed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("history", [None, fp8dist.History()])
def test_a_recipe_can_keep_the_weight_gradient_in_high_precision(history):
    whole = Cast(tile=(None, None))
    linear, x = nn.Linear(32, 24), torch.randn(20, 32)
    layer = converted(linear, Recipe(whole, whole, whole, history, high_precision_weight_grad=True))
    actual, expected = run(layer, x), run(linear, x)
    assert error(actual["weight"], expected["weight"]) < 1e-6
    assert 0.01 < error(actual["input"], expected["input"]) < 0.06


activation_tiles = st.sampled_from([(None, None), (1, None), (1, 128)])


@given(activation_tiles, activation_tiles | st.just((128, 128)), activation_tiles)
def test_any_mix_of_tiles_is_a_recipe(input_tile, weight_tile, grad_tile):
    torch.manual_seed(0)
    recipe = Recipe(Cast(tile=input_tile), Cast(tile=weight_tile), Cast(torch.float8_e5m2, grad_tile))
    linear = nn.Linear(150, 140)
    assert_within_fp8_error(converted(linear, recipe), linear, torch.randn(130, 150))
