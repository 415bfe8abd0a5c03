"""Casts placed by the user."""

from unittest import mock

import pytest
import torch
from torch import nn

from fp8dist import Float8Tensor, Recipe, to_float8
from fp8dist.layers import caster

from ..helpers import RECIPES, add_cast_hooks, assert_close, converted, each_recipe, error, mlp, run


@pytest.mark.parametrize("recipe", [*RECIPES, Recipe(high_precision_weight_grad=True)])
@pytest.mark.parametrize("autocast", [False, True])
def test_casts_in_hooks_give_the_built_in_result(recipe, autocast):
    built_in, hooked = converted(mlp(150, 140), recipe), add_cast_hooks(converted(mlp(150, 140), recipe))
    for step in range(3):
        x = torch.randn(2, 70, 150) * 3**step
        with torch.autocast("cpu", enabled=autocast):
            assert_close(run(hooked, x), run(built_in, x), 1e-3 if autocast else 1e-5)


def test_the_gradient_reaches_the_layer_in_fp8():
    layer, seen = converted(nn.Linear(8, 8)), []
    output = layer(torch.randn(4, 8))
    output.register_hook(lambda grad: seen.append(type(grad)))
    layer.cast_gradient(output).relu_().sum().backward()
    assert seen == [Float8Tensor]


@each_recipe
def test_q_k_and_v_share_one_cast(recipe):
    layers, x = converted(nn.ModuleList(nn.Linear(32, 16) for _ in range(3)), recipe), torch.randn(20, 32)

    def shared(x):
        x = layers[0].cast_input(x)
        return torch.cat([layer(x) for layer in layers])

    expected = run(layers, x, call=lambda x: torch.cat([layer(x) for layer in layers]))
    with mock.patch.object(caster.Caster, "input", autospec=True, side_effect=caster.Caster.input) as casts:
        assert_close(run(layers, x, call=shared), expected, 1e-4)
    assert casts.call_count == 1


@each_recipe
@pytest.mark.parametrize("cast", RECIPES[:3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_input_cast_for_another_recipe(recipe, cast, is_transposed):
    linear, x = nn.Linear(150, 20), torch.randn(150, 150)
    layer, view = converted(linear, recipe), torch.t if is_transposed else torch.Tensor.contiguous
    actual = run(layer, x, call=lambda x: layer(view(to_float8(x, cast))))
    expected = run(linear, x, call=lambda x: linear(view(x)))
    assert_close(actual, expected, 0.07)
    assert error(actual["output"], expected["output"]) < 0.045
