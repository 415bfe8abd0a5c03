"""What Inductor's CUDA code moves and saves, as shares of torchao tensorwise."""

import pytest
import torch
from torch import Tensor, nn

import fp8dist
from tests.library.triton_tools import needs_triton

if torch.version.cuda is None:
    pytest.skip("Inductor needs a CUDA build of torch to write CUDA code", allow_module_level=True)

from benchmarks.compiled_traffic import PEER, count
from benchmarks.launches import launches
from benchmarks.offline_inductor import compile_for_h100
from fp8dist.cast.quantize import row_major

pytestmark = needs_triton

ROWS, COLUMNS = 1024, 256
ELEMENTS = ROWS * COLUMNS


def compiled(module):
    x = torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16, device="meta", requires_grad=True)
    return compile_for_h100(module, lambda: module(x).sum().backward())


def shares(setup, shape):
    """Of the bytes moved, and of the bytes saved."""
    ours, theirs = count(setup, shape), count(PEER, shape)
    return ours.moved / theirs.moved, ours.saved / theirs.saved


@torch.library.custom_op("fp8dist::product_with_two_copies", mutates_args=())
def product_with_two_copies(data: Tensor) -> Tensor:
    return row_major(data.t()).clone()


product_with_two_copies.register_fake(lambda data: data.new_empty(data.shape[::-1]))


class TwoExponentials(nn.Module):
    def forward(self, x):
        return (x.exp() @ x.new_ones(COLUMNS, COLUMNS)).exp(), product_with_two_copies(x.detach() > 0)


def test_the_count_agrees_with_arithmetic_and_sees_inside_an_operator():
    module = TwoExponentials()
    x = torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16, device="meta", requires_grad=True)
    result = compile_for_h100(module, lambda: module(x)[0].sum().backward())
    found = launches(result)
    generated = [(side, size) for side, name, size in found if name.startswith("generated")]
    # x to its exponential and its signs; the ones; the second exponential.
    assert sum(size for side, size in generated if side == "forward") == 9 * ELEMENTS + 2 * COLUMNS**2
    # Two kernels, each with two inputs and an output.
    assert sum(size for side, size in generated if side == "backward") == 12 * ELEMENTS
    called = [(name, size) for _, name, size in found if not name.startswith("generated")]
    assert called == [("transpose_kernel", 2 * ELEMENTS), ("clone", 2 * ELEMENTS)]
    # Both exponentials, and the ones.
    assert result.saved_bytes == 4 * ELEMENTS + 2 * COLUMNS**2


@pytest.mark.slow
def test_delayed_scaling_is_counted_once_it_has_a_history():
    layer = fp8dist.Float8Linear(COLUMNS, COLUMNS, False, "meta", torch.bfloat16, recipe="delayed")
    casts = [launch for launch in launches(compiled(layer)) if launch.name == "cast_kernel"]
    # Input, gradient and transposed weight. The first step would also measure the first two.
    assert [launch.side for launch in casts] == ["forward", "backward", "backward"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["1b", "8b", "multi-head"])
def test_a_converted_plain_model(shape):
    moved, saved = shares("plain:rowwise", shape)
    # Under torch 2.11 our count is the same, and torchao's is lower.
    assert moved <= (0.95 if torch.__version__ >= "2.14" else 0.98)
    assert saved <= 1.005


# Under torch 2.11 our counts are the same, and torchao's are lower.
ALLOWANCE = 1 if torch.__version__ >= "2.14" else 1.04


@pytest.mark.parametrize(
    ("shape", "most_moved", "most_saved"),
    [
        ("1b", 0.70, 0.70),
        pytest.param("8b", 0.70, 0.70, marks=pytest.mark.slow),
        pytest.param("70b", 0.70, 0.70, marks=pytest.mark.slow),
        # These two miss a target of 0.70, as docs/performance.md says. They must get no worse.
        pytest.param("3b", 0.70, 0.715, marks=pytest.mark.slow),
        pytest.param("qwen2.5-1.5b", 0.715, 0.70, marks=pytest.mark.slow),
    ],
)
def test_the_shipped_block(shape, most_moved, most_saved):
    moved, saved = shares("lean:rowwise", shape)
    assert moved <= most_moved * ALLOWANCE
    assert saved <= most_saved


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["1b", "8b"])
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "delayed"])
def test_the_other_recipes(recipe, shape):
    assert shares(f"lean:{recipe}", shape)[0] <= 0.80 * ALLOWANCE
