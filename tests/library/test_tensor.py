import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fp8dist import Cast, Float8Tensor, tensor, to_float8

from .helpers import each_recipe, error

MODES = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


def uneven(*shape):
    return torch.randn(shape) * 2.0 ** torch.randint(-3, 3, (*shape[:-1], 1))


@each_recipe
@MODES
@pytest.mark.parametrize(
    "product",
    [
        lambda x, w, b: torch.mm(x.flatten(0, 1), w.t()),
        lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w.t()),
        lambda x, w, b: torch.addmm(b[:1], x.flatten(0, 1), w.T, beta=0.5, alpha=2),
        lambda x, w, b: torch.matmul(x, w.transpose(0, 1)),
        lambda x, w, b: F.linear(x, w, b),
        lambda x, w, b: w.t() @ w,
        lambda x, w, b: x[0] @ w[:7].t(),
    ],
)
def test_products_use_the_scaled_matmul_and_return_high_precision(recipe, mode, product):
    x, w, bias = to_float8(uneven(2, 5, 200), recipe), to_float8(uneven(30, 200), recipe), torch.randn(30)
    with mode(), mock.patch.object(tensor, "matmul_any_tiles", wraps=tensor.matmul_any_tiles) as scaled:
        result = product(x, w, bias)
    assert scaled.call_count == 1
    assert type(result) is torch.Tensor
    assert error(result, product(x.dequantize().double(), w.dequantize().double(), bias.double())) < 1e-4


@each_recipe
@MODES
@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t + 1,
        lambda t: t.sum(1),
        lambda t: t[1, 2:, ::3],
        lambda t: t.permute(2, 0, 1).contiguous(),
        lambda t: t.reshape(6, 4, 50),
        lambda t: t.view(-1),
        lambda t: t[0].t().reshape(-1),
        lambda t: t.split(150, 2)[1],
        lambda t: t.unsqueeze(0).expand(4, -1, -1, -1),
        lambda t: t[[1, 0]],
        lambda t: t[0, 0, 0],
        lambda t: torch.cat([t, torch.ones(1, 3, 200)]),
        lambda t: t @ torch.ones(200, 2),
        lambda t: t @ t.mT,
        lambda t: t.double(),
        lambda t: t.to(torch.int32),
        lambda t: torch.zeros_like(t),
        lambda t: torch.empty(2, 3, 200).copy_(t),
        copy.deepcopy,
        lambda t: pickle.loads(pickle.dumps(t)),
    ],
)
def test_any_other_operation_is_right(recipe, mode, operation):
    original = to_float8(uneven(2, 3, 200), recipe)
    expected = operation(original.dequantize())
    with mode():
        torch.testing.assert_close(operation(original) + 0, expected)


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (lambda t: t.add_(1), "add_"),
        (lambda t: t[0].zero_(), "zero_"),
        (lambda t: t[:, 1:].copy_(torch.ones(4, 3)), "copy_"),
        (lambda t: torch.add(t, 1, out=t), "add.out"),
        (lambda t: t.view(torch.int32), "view.dtype"),
        (lambda t: t.as_strided((2, 2), (1, 1)), "as_strided"),
    ],
)
def test_an_operation_that_cannot_be_right_is_named(operation, name):
    with pytest.raises(NotImplementedError, match=name):
        operation(to_float8(torch.randn(4, 4)))


def test_it_holds_one_byte_an_element_and_stands_for_the_original_dtype():
    x = torch.randn(3, 5, 256, dtype=torch.bfloat16)
    cast = to_float8(x, Cast(torch.float8_e5m2, (1, 128)))
    assert (cast.shape, cast.dtype) == (x.shape, x.dtype)
    assert (cast.fp8.dtype, cast.fp8.nbytes, cast.scale.shape) == (torch.float8_e5m2, x.numel(), (15, 2))
    assert 0.04 < error(cast.dequantize(), x) < 0.06
    with pytest.raises(TypeError, match="int64"):
        to_float8(torch.arange(3))


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_gradients_pass_through_and_graphs_take_and_return_it(backend):
    def function(x, w):
        cast = to_float8(x)
        return F.linear(cast, w).sum() + cast.dequantize().sum(), cast

    x, w = torch.randn(5, 32, requires_grad=True), to_float8(torch.randn(8, 32))
    loss, cast = (torch.compile(function, backend=backend, fullgraph=True) if backend else function)(x, w)
    loss.backward()
    assert isinstance(cast, Float8Tensor)
    torch.testing.assert_close(x.grad, (w.dequantize().sum(0) + 1).expand(5, 32))
