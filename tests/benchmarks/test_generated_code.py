"""Triton 3.8 can miscompile a transposed one-byte store beside a NaN-propagating minimum or maximum.

Our operations give Inductor neither. Without the store, a model's own relu or clamp is harmless too.
"""

import pytest
import torch
from torch import nn

import fp8dist
from fp8dist.cast.operands import Target
from fp8dist.cast.quantize import dequantize, quantize
from fp8dist.recipe import E4M3, ROW, WHOLE
from tests.library.triton_tools import needs_triton

if torch.version.cuda is None:
    pytest.skip("Inductor needs a CUDA build of torch to write CUDA code", allow_module_level=True)

from benchmarks.compiled_traffic import count
from benchmarks.offline_inductor import compile_for_h100

from .generated_kernels import kernels_of

pytestmark = needs_triton


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x.exp(), self.function(x.detach())


class Layers(nn.Sequential):
    def forward(self, x):  # torch 2.11 would skip PyTorch's own, and compile the layers one by one
        return super().forward(x)


def kernels_for(module):
    x = torch.empty(2048, 512, dtype=torch.bfloat16, device="meta", requires_grad=True)
    return kernels_of(compile_for_h100(module, lambda: module(x)[0].sum().backward()))


def casts_in(function):
    return [kernel for kernel in kernels_for(Function(function)) if kernel.stores_bytes]


def test_the_checks_find_the_pattern_where_it_is():
    (exposed,) = casts_in(lambda x: x.relu().to(E4M3).t().contiguous())
    (harmless,) = casts_in(lambda x: x.abs().to(E4M3))
    assert exposed.transposes_bytes
    assert not harmless.transposes_bytes
    # Earlier versions write a maximum as a comparison.
    assert exposed.has_nan_propagating_extremum == (torch.__version__ >= "2.14")
    assert not harmless.has_nan_propagating_extremum


@pytest.mark.parametrize(
    "recipe", [pytest.param(r, marks=() if r == "rowwise" else pytest.mark.slow) for r in fp8dist.RECIPES]
)
def test_no_bytes_are_transposed_beside_a_models_relu_or_clamp(recipe):
    with torch.device("meta"):
        layers = nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512), nn.Hardtanh(), nn.Linear(512, 1024)
    kernels = kernels_for(fp8dist.convert(Layers(*layers).bfloat16(), recipe))
    assert any(kernel.stores_bytes for kernel in kernels)
    assert not [kernel.name for kernel in kernels if kernel.transposes_bytes]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["plain", "fused", "lean"])
@pytest.mark.parametrize("recipe", fp8dist.RECIPES)
def test_a_block_has_neither_half_of_the_pattern(model, recipe):
    casts = [
        kernel for kernel in kernels_of(count(f"{model}:{recipe}", "1b").compiled) if kernel.stores_bytes
    ]
    assert casts or model != "plain"
    assert not [kernel.name for kernel in casts if kernel.transposes_bytes]
    assert not [kernel.name for kernel in casts if kernel.has_nan_propagating_extremum]


@pytest.mark.slow
def test_saturating_free_scaled_and_dequantising_casts_have_no_such_extremum():
    @torch.compiler.allow_in_graph
    def casts(x):
        given = quantize(x, Target(E4M3, WHOLE, x.new_ones((1, 1), dtype=torch.float32)))
        free = quantize(dequantize(given, x.dtype), Target(E4M3, ROW, power_of_two=False))
        return given.data, free.data

    kernels = kernels_for(Function(casts))
    assert any(kernel.stores_bytes for kernel in kernels)
    assert not [kernel.name for kernel in kernels if kernel.has_nan_propagating_extremum]
