"""The Triton kernels: equal to the reference in the interpreter or on a GPU, and compilable for sm90."""

import io
import re
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fp8dist
from benchmarks.sm90 import compiled_for_sm90
from fp8dist.cast import definition as definitions
from fp8dist.cast.operands import Rounded, Target, shape_of
from fp8dist.cast.quantize import (
    casts_of,
    column_sums,
    materialize,
    quantize,
    row_major,
    tile_amax,
)
from fp8dist.ops.chain import Gradients
from fp8dist.ops.norm import Normalized
from fp8dist.ops.rope import RotatedGradient
from fp8dist.ops.swiglu import Gated, GatedGradient
from fp8dist.parallel.gradient_message import decode_and_sum
from fp8dist.recipe import BLOCK, E4M3, E5M2, ROW, ROW_BLOCK, WHOLE

from ..helpers import each_recipe, error, run
from ..strategies import formats, matrices, tiles
from ..triton_tools import interpret, needs_triton, reference

pytestmark = needs_triton


def quantize_both_ways(source, straight, flipped):
    return casts_of(source, straight, flipped)[:2]


@pytest.fixture(scope="module", params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel_and_reference(request):
    """Gives what `function(*args)` returns through the kernels, and through the reference."""
    if request.param == "interpreter":
        return lambda function, *args: (unpack(interpret(packed_call, function, pack(args))), function(*args))

    def on_gpu_and_cpu(function, *args):
        actual = each_tensor(function(*each_tensor(args, torch.Tensor.cuda)), torch.Tensor.cpu)
        with RoundingAsSm89() if torch.cuda.get_device_capability() < (9, 0) else nullcontext():
            return actual, function(*args)

    return on_gpu_and_cpu


class RoundingAsSm89(TorchDispatchMode):
    """There Triton converts to FP8 through fp16, which it rounds toward zero."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") in (E4M3, E5M2):
            nearest = args[0].half()
            overshoots = nearest.float().abs() > args[0].abs()
            args = ((nearest.view(torch.int16) - overshoots.short()).view(torch.float16).float(),)
        return func(*args, **kwargs)


def test_the_model_of_sm89s_rounding():
    with compiled_for_sm90(capability=89) as built:
        quantize(torch.empty(64, 256, device="meta"), Target(E4M3, ROW))
    conversions = set(re.findall(r"cvt\.(r[nz])\S*\.(e4m3x2|f16)\.(f16x2|f32)", built[0].binary.asm["ptx"]))
    assert conversions == {("rz", "f16", "f32"), ("rn", "e4m3x2", "f16x2")}
    # Just past a tie, and on the far side of it only by less than fp16 can hold.
    values = torch.tensor([17 + 2**-8, 17 + 2**-6, -17 - 2**-8, 19.0])
    with RoundingAsSm89():
        assert values.to(E4M3).tolist() == [16, 18, -16, 20]
    assert values.to(E4M3).tolist() == [18, 18, -18, 20]


def each_tensor(value, function):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [each_tensor(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


def pack(value):
    """As bytes: tensors sent to another process would share their memory with it."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def unpack(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def packed_call(function, args):
    return pack(function(*unpack(args)))


def assert_same_bits(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        actual, expected = (t.float().nan_to_num(nan=12345.0, posinf=torch.inf) for t in (actual, expected))
        assert torch.equal(actual.contiguous().view(torch.int32), expected.contiguous().view(torch.int32))
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    else:
        assert actual == expected


@st.composite
def sources(draw):
    matrix = draw(matrices(finite=False))
    kind = draw(st.sampled_from(["plain", "plain", "rounded", "fp8"]))
    if kind == "rounded":
        return Rounded(matrix, draw(st.sampled_from([torch.bfloat16, torch.float16])))
    return quantize(matrix, Target(draw(formats), draw(tiles))) if kind == "fp8" else matrix


@st.composite
def targets(draw, columns, dtype, power_of_two):
    kind = draw(st.sampled_from(["current", "current", "folded", "given"]))
    if kind == "given":
        return Target(dtype, WHOLE, torch.full((1, 1), 2.0 ** draw(st.integers(-12, 4))))
    fold = 2.0 ** -(torch.arange(columns) % 5 + 7.0) if kind == "folded" else None
    return Target(dtype, draw(tiles), fold=fold, power_of_two=power_of_two)


@pytest.mark.parametrize("ways", ["straight", "flipped", "both"])
@given(data=st.data())
def test_the_cast_equals_the_reference_bit_for_bit(kernel_and_reference, ways, data):
    source, dtype = data.draw(sources()), data.draw(formats)
    rows, columns = shape_of(source)
    power_of_two = ways != "straight" or data.draw(st.booleans())
    straight = data.draw(targets(columns, dtype, power_of_two)) if ways != "flipped" else None
    flipped = data.draw(targets(rows, dtype, True)) if ways != "straight" else None
    assert_same_bits(*kernel_and_reference(quantize_both_ways, source, straight, flipped))


def observed_amax(matrix, scale):
    observed = matrix.new_zeros((1, 1), dtype=torch.float32)
    return quantize(matrix, Target(E4M3, WHOLE, scale, observed=observed)), observed


@given(matrices(finite=False), st.booleans())
def test_the_cast_observes_the_amax(kernel_and_reference, matrix, is_given):
    assert_same_bits(*kernel_and_reference(observed_amax, matrix, torch.ones(1, 1) if is_given else None))


def amax_and_recast(matrix, tile):
    """What a shard goes through, and a weight in backward."""
    scale = quantize(matrix, Target(E4M3, tile)).scale
    flipped = Target(E4M3, tile[::-1], scale.t())
    return tile_amax(matrix, tile), quantize_both_ways(matrix, Target(E4M3, tile, scale), flipped)


@given(matrices(finite=False), tiles | st.sampled_from([(BLOCK, 1), (1, 1), (None, 1)]))
def test_amax_alone_and_known_scales_for_any_tile(kernel_and_reference, matrix, tile):
    assert_same_bits(*kernel_and_reference(amax_and_recast, matrix, tile))


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (2, 16385)])
@pytest.mark.parametrize("tile", [WHOLE, ROW, ROW_BLOCK])
def test_empty_and_very_wide_matrices(kernel_and_reference, shape, tile):
    assert_same_bits(*kernel_and_reference(quantize, torch.randn(shape), Target(E4M3, tile)))


def test_the_transposition_of_bytes(kernel_and_reference):
    data = torch.randn(300, 260).to(E4M3)[:, :130].t()
    actual, expected = kernel_and_reference(row_major, data)
    assert actual.is_contiguous()
    assert_same_bits(actual, expected)


def once_and_transposed(matrix, fold):
    return quantize_both_ways(matrix, Target(E4M3, ROW), Target(E4M3, ROW, fold=fold, from_straight=True))


@given(
    matrices(finite=False).map(lambda matrix: matrix.float().clamp(-1e30, 1e30))
    | st.just(torch.randn(3, 8200))
)
def test_a_transposed_cast_from_the_straight_bytes(kernel_and_reference, matrix):
    fold = 2.0 ** -(torch.arange(len(matrix)) % 5 + 7.0)
    assert_same_bits(*kernel_and_reference(once_and_transposed, matrix, fold))


def producer_results(x, weight, grad, tile):
    """In high precision, and in FP8."""
    target, (rows, columns) = Target(E4M3, tile), x.shape
    pairs, halved = quantize(x, Target(E4M3, ROW_BLOCK)), grad[:, : columns // 2]
    norm = Normalized(x, grad, weight, 1e-5, x.dtype)
    if columns > 16384:
        norm = norm.again(norm.byproducts())
    sources = [norm, Gated(x, Target(E4M3, ROW_BLOCK)), GatedGradient(x, halved)]
    sources += [GatedGradient(pairs, halved, Target(E4M3, ROW_BLOCK))]
    if columns % 12 == 0:
        sources += [RotatedGradient(x, halved, -halved, grad[:, :6].reshape(rows, 2, 3).transpose(0, 1))]
    precise, cast = [], []
    for source in sources:
        values, byproducts = materialize(source, torch.float32)
        precise += [column_sums(source)] if type(source) in (GatedGradient, RotatedGradient) else []
        precise += [values, *(each for each in byproducts if isinstance(each, torch.Tensor))]
        straight, flipped, byproducts = casts_of(
            source, target, None if type(source) in (Normalized, Gated) else target
        )
        cast += [each for each in (straight, flipped, *byproducts) if isinstance(each, tuple)]
    saved, gradients = norm.again(() if columns > 16384 else tuple(precise[1:3])), Gradients(grad, x)
    precise += [*saved.backward(gradients), gradients.value]
    cast += [casts_of(saved, None, target).flipped]
    return [each for each in precise if each is not None], [definitions.values(each) for each in cast]


@pytest.mark.parametrize("tile", [WHOLE, ROW, ROW_BLOCK])
@pytest.mark.parametrize(("shape", "has_weight"), [((37, 300), True), ((3, 6), False), ((70, 2048), True)])
def test_the_producers_match_their_definitions(kernel_and_reference, tile, shape, has_weight):
    if shape[0] > 50 and tile != ROW:
        shape = (2, 16500)
    weight = torch.randn(shape[1]) if has_weight else None
    actual, expected = kernel_and_reference(
        producer_results, torch.randn(shape), weight, torch.randn(shape), tile
    )
    precise, cast = (
        [error(*pair) for pair in zip(*each, strict=True)] for each in zip(actual, expected, strict=True)
    )
    assert max(precise) < 2e-6
    # exp and rsqrt differ in the last bit, which now and then tips an FP8 rounding.
    assert max(cast) < 2e-3


def decoded_sum(parts, own, position):
    out = torch.empty_like(own)
    decode_and_sum(parts, own, position, 0.25, out)
    return out


@pytest.mark.parametrize(("peers", "rows", "columns", "position"), [(2, 1, 5000, 1), (3, 2, 130, 0)])
def test_decode_and_sum(kernel_and_reference, peers, rows, columns, position):
    parts = quantize(torch.randn(peers * rows, columns), Target(E4M3, ROW_BLOCK, power_of_two=False))
    assert error(*kernel_and_reference(decoded_sum, parts, torch.randn(rows, columns), position)) < 1e-6


def steps_both_ways(recipe):
    def two_steps():
        torch.manual_seed(0)
        layer, x = fp8dist.Float8Linear(150, 140, recipe=recipe), torch.randn(2, 70, 150)
        return [run(layer, x * factor) for factor in (1, 3)][-1]

    with_kernels = two_steps()
    with reference():
        return {name: error(with_kernels[name], value) for name, value in two_steps().items()}


@each_recipe
def test_a_layer_gives_the_same_step_through_the_kernels(recipe):
    # The emulated product may sum a transposed operand in another order.
    assert max(interpret(steps_both_ways, recipe).values()) < 1e-6


def test_the_gradient_reduction_compiles_for_sm90():
    gradients = torch.empty(8, 1 << 20, device="meta")
    with compiled_for_sm90() as binaries:
        parts = quantize(gradients, Target(E4M3, ROW_BLOCK, power_of_two=False))
        decoded_sum(parts, gradients[:1], 3)
        tile_amax(Rounded(gradients, torch.bfloat16), ROW)
    assert [binary.name for binary in binaries] == ["load_matrix", "decode_and_sum_kernel", "load_matrix"]


@pytest.mark.parametrize("compiler", [None, "no-such-compiler", "false"])
def test_a_missing_c_compiler_is_named(compiler, monkeypatch, tmp_path):
    from triton.runtime.build import compile_module_from_src

    from fp8dist.cast.kernels.launch import launch

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    else:
        monkeypatch.setattr("shutil.which", lambda name: None)
    kernels = {(1,): lambda x: compile_module_from_src("int unused;", "launcher")}
    with pytest.raises(RuntimeError, match="Install a C compiler and Python's headers"):
        launch(kernels, 1, torch.ones(1), writes=[])
