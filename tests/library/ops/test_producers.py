import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fp8dist import Float8Tensor, Recipe, ops

from ..helpers import RECIPES, assert_close, converted, each_recipe, run, saved_for_backward
from ..strategies import sizes


class PlainSwiGLU(nn.Module):
    def forward(self, x):
        return F.silu(x[..., 0::2]) * x[..., 1::2]


def feed_forward(fused, width=64, hidden=128, affine=True, **options):
    torch.manual_seed(0)
    norm = (ops.RMSNorm if fused else nn.RMSNorm)(width, 1e-5, affine)
    if affine:
        nn.init.uniform_(norm.weight, 0.5, 1.5)
    gate = ops.SwiGLU(**options) if fused else PlainSwiGLU()
    return nn.Sequential(norm, nn.Linear(width, 2 * hidden), gate, nn.Linear(hidden, width))


@given(sizes, sizes.filter(lambda n: n > 2), sizes, st.booleans())
def test_unconverted_they_equal_pytorchs_in_float64(tokens, width, hidden, affine):
    fused, plain = (feed_forward(each, width, hidden, affine) for each in (True, False))
    x = torch.randn(2, tokens, width)
    assert_close(run(fused, x), run(plain.double(), x.double()), 1e-5)


@pytest.mark.parametrize("recipe", [*RECIPES, Recipe(high_precision_weight_grad=True)])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_converted_they_give_the_unfused_result(recipe, backend):
    fused, unfused = (converted(feed_forward(each), recipe) for each in (True, False))
    call = torch.compile(fused, backend=backend, fullgraph=True) if backend else fused
    for _ in range(2):
        x = torch.randn(2, 30, 64)
        assert_close(run(fused, x, call=call), run(unfused, x), 2e-3)


def test_they_write_fp8_only_for_a_layer_that_takes_it():
    model, x = converted(feed_forward(True), skip="3"), torch.randn(4, 64)
    assert type(model[0](x)) is Float8Tensor
    assert type(model[:3](x)) is torch.Tensor
    assert type(ops.RMSNorm(64)(x, into=model[1])) is Float8Tensor
    assert list(model.state_dict()) == list(feed_forward(False).state_dict())


@each_recipe
@pytest.mark.parametrize(("save_fp8", "hidden_bytes"), [(False, 2 * 1024 + 512), (True, 1024)])
def test_what_a_feed_forward_block_saves(recipe, save_fp8, hidden_bytes):
    model = converted(feed_forward(True, 256, 512, save_fp8=save_fp8).bfloat16(), recipe)
    saved = saved_for_backward(model, torch.randn(100, 256, dtype=torch.bfloat16, requires_grad=True))
    values = {t.data_ptr(): t.nbytes for t in saved if t.dtype != torch.float32}
    assert sum(values.values()) == 100 * (2 * 256 + 256 + hidden_bytes)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_saving_in_fp8_rounds_only_the_gradients(recipe, backend):
    lean, full = (feed_forward(True, save_fp8=each) for each in (True, False))
    if recipe:
        lean, full = converted(lean, recipe), converted(full, recipe)
    x = torch.randn(2, 70, 64)
    actual = run(lean, x, call=torch.compile(lean, backend=backend, fullgraph=True) if backend else lean)
    expected = run(full, x)
    torch.testing.assert_close(actual["output"], expected["output"])
    assert_close(actual, expected, 0.08)


def test_wrong_widths_are_refused():
    with pytest.raises(ValueError, match="got 7 columns"):
        ops.SwiGLU()(torch.randn(2, 7))
    with pytest.raises(RuntimeError, match="expected 8 features"):
        ops.RMSNorm(8)(torch.randn(2, 7))
    with pytest.raises(ValueError, match="last dimension only"):
        ops.RMSNorm((2, 4))


def test_only_the_next_layer_of_a_sequential_gets_rounded_values():
    model, x, seen = converted(nn.Sequential(ops.RMSNorm(32), nn.Linear(32, 8))), torch.randn(4, 32), []
    exact = nn.functional.rms_norm(x, (32,))
    with pytest.raises(RuntimeError, match="something else reads the result"):
        model[0](x) + x
    torch.testing.assert_close(model[0](x, into=nn.Identity()), exact)
    model[0].register_forward_hook(lambda *args: seen.append(args[2]))
    model(x)
    torch.testing.assert_close(seen, [exact])
