"""The hardware path of the matrix product: layouts, padding and scales."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fp8dist
from benchmarks.cuda_product import hopper_scaled_mm
from fp8dist.cast import definition
from fp8dist.cast.operands import Quantized, Target
from fp8dist.cast.quantize import quantize
from fp8dist.gemm import table
from fp8dist.gemm.matmul import matmul_any_tiles
from fp8dist.recipe import E4M3, E5M2

from ..helpers import assert_close, each_recipe, error, run
from ..strategies import dtypes, formats, sizes, tiles
from ..triton_tools import needs_triton


@contextlib.contextmanager
def hardware_path_on_cpu():
    with (
        mock.patch("fp8dist.gemm.table.architecture", return_value="hopper"),
        mock.patch("fp8dist.gemm.table.scaled_mm", side_effect=hopper_scaled_mm) as calls,
    ):
        yield calls


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with hardware_path_on_cpu() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def operand(rows, columns, dtype, tile, is_flipped, device):
    matrix = torch.randn(rows, columns) * 2.0 ** torch.randint(-3, 3, (rows, 1))
    matrix = (matrix * 2.0 ** torch.randint(-3, 3, (columns,))).to(device)
    return (
        quantize(matrix.t(), Target(dtype, tile)).t() if is_flipped else quantize(matrix, Target(dtype, tile))
    )


@given(sizes, sizes | st.just(512), sizes, formats, tiles, tiles, dtypes, st.tuples(*[st.booleans()] * 3))
def test_any_two_tilings_multiply_as_their_values_do(device, m, k, n, a_format, a_tile, b_tile, dtype, flags):
    torch.manual_seed(0)
    a, b = operand(m, k, a_format, a_tile, flags[0], device), operand(n, k, E4M3, b_tile, flags[1], device)
    bias = torch.randn(n, dtype=dtype, device=device) if flags[2] else None
    actual = matmul_any_tiles(a, b, dtype, bias)
    left, right = definition.values(a).double(), definition.values(b).double()
    expected = left @ right.t() + (0 if bias is None else bias.double())
    assert actual.dtype == dtype
    assert (actual - expected).norm() <= 0.005 * ((left.abs() @ right.abs().t()).norm() + expected.norm())


@each_recipe
@pytest.mark.parametrize("shape", [(1, 5, 3), (17, 300, 130), (256, 512, 512), (33, 640, 256)])
def test_a_layer_on_the_hardware_path_equals_its_emulation(device, recipe, shape):
    tokens, inputs, outputs = shape
    layer, x = fp8dist.Float8Linear(inputs, outputs, recipe=recipe), torch.randn(tokens, inputs)
    with mock.patch("fp8dist.gemm.table.architecture", return_value="none"):
        emulated = [run(layer, x) for _ in range(2)][-1]
    assert_close(run(layer.to(device), x.to(device)), emulated, 1e-6 if device == "cpu" else 5e-3)


class ScaledProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.split(".")[0] in ("mm", "addmm", "_scaled_mm", "blockwise_product"):
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@needs_triton
@each_recipe
@given(sizes, sizes | st.just(512), sizes, dtypes)
def test_all_three_products_pass_pytorchs_cuda_checks(recipe, tokens, inputs, outputs, dtype):
    layer = fp8dist.Float8Linear(inputs, outputs, device="meta", dtype=dtype, recipe=recipe)
    x = torch.empty(tokens, inputs, device="meta", dtype=dtype, requires_grad=True)
    with ScaledProducts() as products:
        layer(x).sum().backward()
    assert (
        products.names == ["blockwise_product.default" if recipe == "blockwise" else "_scaled_mm.default"] * 3
    )
    assert (x.grad.shape, layer.weight.grad.shape) == (x.shape, layer.weight.shape)


def test_those_checks_do_run_on_meta_tensors():
    a, scale = torch.empty(16, 24, device="meta", dtype=E4M3), torch.empty((), device="meta")
    with pytest.raises(RuntimeError, match="divisible by 16"):
        torch._scaled_mm(a, a.t(), scale, scale, out_dtype=torch.bfloat16)


@needs_triton
@pytest.mark.skipif(torch.version.cuda is None, reason="this build of PyTorch cannot fake CUDA tensors")
@each_recipe
def test_fake_cuda_tensors_take_the_hardware_path(recipe):
    with FakeTensorMode(), torch.no_grad():
        layer = fp8dist.Float8Linear(64, 32, device="cuda", dtype=torch.bfloat16, recipe=recipe)
        with ScaledProducts() as products:
            layer(torch.empty(20, 64, device="cuda", dtype=torch.bfloat16))
    assert products.names == ["blockwise_product.default" if recipe == "blockwise" else "_scaled_mm.default"]


@each_recipe
def test_the_hardware_path_traces_with_dynamic_shapes(recipe):
    layer = fp8dist.Float8Linear(200, 72, device="meta", dtype=torch.bfloat16, recipe=recipe)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (17, 33, 256):
        x = torch.empty(tokens, 200, device="meta", dtype=torch.bfloat16, requires_grad=True)
        compiled(x).sum().backward()
        assert x.grad.shape == x.shape


def test_two_e5m2_operands_never_reach_the_hardware():
    a = quantize(torch.randn(16, 16), Target(E5M2, (None, None)))
    with hardware_path_on_cpu() as calls:
        product = matmul_any_tiles(a, a, torch.float32)
    assert not calls.called
    assert error(product, definition.values(a) @ definition.values(a).t()) < 1e-6


def test_a_gpu_without_fp8_units_gets_one_warning_with_the_reason():
    data = mock.Mock(device=torch.device("cuda", 77), is_cpu=False)
    operands = [Quantized(data, None, tile) for tile in ((1, None), (1, 128))]
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.get_device_name", return_value="A100"),
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        pytest.warns(UserWarning, match="A100 is not") as warnings,
    ):
        calls = [table.call_for(each, each) for each in operands]
    assert calls == [table.emulated] * 2
    assert len(warnings) == 1
