"""The Triton kernels: equal to the reference in the interpreter or on a GPU, and compilable for sm90."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fp8dist
from fp8dist.distributed.gradient_message import decode_and_sum
from fp8dist.operands import Gated, Normalized, Rounded, Target, shape_of
from fp8dist.ops.gradients import rms_norm_gradients, swiglu_gradient
from fp8dist.quantize import (
    materialize,
    quantize,
    quantize_both_ways,
    quantize_transposed,
    row_major,
    tile_amax,
)
from fp8dist.recipe import BLOCK, E4M3, ROW, ROW_BLOCK, WHOLE

from .helpers import each_recipe, error, run
from .strategies import formats, matrices, tiles
from .triton_tools import compiled_for_sm90, interpret, needs_triton, reference

pytestmark = needs_triton


@pytest.fixture(scope="module", params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel_and_reference(request):
    """Gives what `function(*args)` returns through the kernels, and through the reference."""
    if request.param == "interpreter":
        return lambda function, *args: (unpack(interpret(packed_call, function, pack(args))), function(*args))
    return lambda function, *args: (
        each_tensor(function(*each_tensor(args, torch.Tensor.cuda)), torch.Tensor.cpu),
        function(*args),
    )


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


def producer_results(x, weight, grad, tile):
    results = []
    for source in (Normalized(x, weight, 1e-5), Gated(x)):
        results += [
            materialize(source, torch.float32),
            materialize(quantize(source, Target(E4M3, tile)), torch.float32),
        ]
    recomputed = Gated(*quantize(x, Target(E4M3, ROW_BLOCK))[:2])
    results.append(materialize(quantize_transposed(recomputed, Target(E4M3, tile)), torch.float32))
    halved = grad[:, : x.shape[1] // 2]
    results += [swiglu_gradient(p, halved, x.dtype) for p in (x, quantize(x, Target(E4M3, ROW_BLOCK)))]
    return results + [g for g in rms_norm_gradients(Normalized(x, weight, 1e-5), grad) if g is not None]


@pytest.mark.parametrize("tile", [WHOLE, ROW, ROW_BLOCK])
@pytest.mark.parametrize(("shape", "has_weight"), [((37, 300), True), ((3, 6), False), ((600, 2048), True)])
def test_the_producers_match_their_definitions(kernel_and_reference, tile, shape, has_weight):
    if shape[0] > 100 and tile != ROW:
        shape = (5, shape[1])
    weight = torch.randn(shape[1]) if has_weight else None
    actual, expected = kernel_and_reference(
        producer_results, torch.randn(shape), weight, torch.randn(shape), tile
    )
    errors = [error(a, e) for a, e in zip(actual, expected, strict=True)]
    # exp and rsqrt differ in the last bit, which now and then tips an FP8 rounding.
    assert max(errors[1], *errors[3:5]) < 2e-3
    assert max(errors[0], errors[2], *errors[5:]) < 2e-6


def decoded_sum(parts, own, position):
    out = torch.empty_like(own)
    decode_and_sum(parts, own, position, 0.25, out)
    return out


@pytest.mark.parametrize(("peers", "rows", "columns", "position"), [(2, 1, 5000, 1), (3, 2, 130, 0)])
def test_decode_and_sum(kernel_and_reference, peers, rows, columns, position):
    parts = quantize(torch.randn(peers * rows, columns), Target(E4M3, ROW_BLOCK, power_of_two=False))
    assert error(*kernel_and_reference(decoded_sum, parts, torch.randn(rows, columns), position)) < 1e-6


def feed_forward(recipe, width, hidden, **factory):
    torch.manual_seed(0)
    return fp8dist.convert(
        nn.Sequential(
            fp8dist.ops.RMSNorm(width, **factory),
            nn.Linear(width, 2 * hidden, **factory),
            fp8dist.ops.SwiGLU(save_fp8=True),
            nn.Linear(hidden, width, **factory),
            nn.Linear(width, width, **factory),
        ),
        recipe,
    )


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


@each_recipe
def test_every_kernel_of_a_step_compiles_for_sm90(recipe):
    model = feed_forward(recipe, 4096, 14336, device="meta", dtype=torch.bfloat16)
    x = torch.empty(8192, 4096, device="meta", dtype=torch.bfloat16, requires_grad=True)
    with compiled_for_sm90() as binaries:
        for _ in range(2):
            output = model(x)
            output.backward(torch.empty_like(output))
    names = {binary.name for binary in binaries}
    assert names >= {"cast_kernel", "rms_norm_backward_kernel", "swiglu_backward_kernel"}
    for binary in binaries:
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= 227 * 1024
    # The kernels count on this instruction to saturate, and so does the interpreter's stand-in for it.
    assert any("cvt.rn.satfinite.e4m3x2.f32" in binary.asm["ptx"] for binary in binaries)
    if recipe in ("tensorwise", "delayed"):
        assert any("cvt.rn.satfinite.e5m2x2.f32" in binary.asm["ptx"] for binary in binaries)


def test_the_gradient_reduction_compiles_for_sm90():
    gradients = torch.empty(8, 1 << 20, device="meta")
    with compiled_for_sm90() as binaries:
        parts = quantize(gradients, Target(E4M3, ROW_BLOCK, power_of_two=False))
        decoded_sum(parts, gradients[:1], 3)
        tile_amax(Rounded(gradients, torch.bfloat16), ROW)
    assert [binary.name for binary in binaries] == ["cast_kernel", "decode_and_sum_kernel", "cast_kernel"]
