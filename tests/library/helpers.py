import copy

import pytest
import torch
from torch import nn

import fp8dist

RECIPES = list(fp8dist.RECIPES)
each_recipe = pytest.mark.parametrize("recipe", RECIPES)

# Two e4m3 operands err by 3.7%; with an e5m2 gradient, by 5.9%.
OUTPUT_ERROR, GRADIENT_ERROR = 0.06, 0.09


def error(actual, expected):
    """Relative L2 error, in float64."""
    actual, expected = (t.detach().double().cpu() for t in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def mlp(width=32, hidden=48, bias=True, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, hidden, bias), nn.GELU(), nn.Linear(hidden, width, bias))


def converted(model, recipe="rowwise", **options):
    return fp8dist.convert(copy.deepcopy(model), recipe, **options)


def run(model, x, grad=None, call=None):
    """The output, the input's gradient and each parameter's, by name."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    output = (model if call is None else call)(x)
    if grad is None:
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(grad.to(output))
    grads = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), "input": x.grad, **grads}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name]) for name in expected}
    assert all(value <= tolerance for value in errors.values()), errors


def assert_within_fp8_error(layer, original, x, grad=None):
    actual, expected = run(layer, x, grad), run(copy.deepcopy(original).double(), x.double(), grad)
    assert error(actual["output"], expected["output"]) < OUTPUT_ERROR
    assert_close(actual, expected, GRADIENT_ERROR)


def saved_for_backward(model, x):
    """The tensors that autograd keeps, other than parameters."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    return [t for t in saved if not isinstance(t, nn.Parameter)]


def add_cast_hooks(model):
    for layer in model.modules():
        if isinstance(layer, fp8dist.Float8Linear):
            layer.register_forward_pre_hook(lambda module, args: (module.cast_input(args[0]),))
            layer.register_forward_hook(lambda module, args, output: module.cast_gradient(output))
    return model
