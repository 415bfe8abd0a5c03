"""A second derivative is right or raises, and is never silently zero."""

import pytest
import torch
from torch import nn

import fp8dist
from fp8dist import ops

from ..helpers import add_cast_hooks, converted

MODELS = {
    "linear": lambda: converted(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))),
    "hooks": lambda: add_cast_hooks(converted(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))),
    "frozen": lambda: fp8dist.freeze(converted(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))),
    "norm": lambda: ops.RMSNorm(4),
    "swiglu": ops.SwiGLU,
    "head": lambda: lambda x, head=ops.CrossEntropyHead(4, 5): head(x, torch.tensor([1, 2])),  # noqa: B008
}


def hessian(function, x):
    return torch.autograd.functional.hessian(function, x)


def penalty(function, x):
    (grad,) = torch.autograd.grad(function(x) + x.square().sum(), x, create_graph=True)
    grad.square().sum().backward(inputs=[x])


def forward_over_reverse(function, x):
    return torch.func.jvp(torch.func.grad(function), (x,), (x,))


@pytest.mark.parametrize("route", [hessian, penalty, forward_over_reverse])
@pytest.mark.parametrize("name", MODELS)
def test_every_route_raises(name, route):
    model = MODELS[name]()
    with pytest.raises(RuntimeError, match=r"no second derivative|functorch"):
        route(lambda x: model(x).sum(), torch.randn(2, 4, requires_grad=True))


def test_a_cast_alone_passes_both_derivatives_through():
    x = torch.randn(2, 4)
    actual = hessian(lambda x: fp8dist.to_float8(x).dequantize().square().sum(), x)
    torch.testing.assert_close(actual.view(8, 8), 2 * torch.eye(8))
