"""The reference cast, against a float64 search of each format's values."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8dist import Cast, History, Recipe
from fp8dist.cast import definition
from fp8dist.cast.operands import Quantized, Target, grid_shape
from fp8dist.cast.quantize import dequantize, quantize
from fp8dist.recipe import E4M3, E5M2, ROW, SQUARE_BLOCK, WHOLE

from ..strategies import formats, matrices, tiles


def magnitudes(dtype):
    """A format's finite values from zero up, worked out from its bit layout."""
    mantissa_bits, bias, count = (3, 7, 127) if dtype == E4M3 else (2, 15, 124)
    exponent, mantissa = np.divmod(np.arange(count), 2**mantissa_bits)
    return (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


def nearest(values, dtype):
    table = magnitudes(dtype)
    above = np.clip(np.searchsorted(table, np.abs(values)), 1, len(table) - 1)
    middle = (table[above] + table[above - 1]) / 2
    rounds_up = (np.abs(values) > middle) | ((np.abs(values) == middle) & (above % 2 == 0))
    return np.sign(values) * table[above - 1 + rounds_up]


@given(matrices(), tiles, formats)
def test_each_tile_is_rounded_to_nearest_under_the_smallest_power_of_two_that_fits(matrix, tile, dtype):
    result = quantize(matrix, Target(dtype, tile))
    values, data = matrix.double().numpy(), result.data.double().numpy()
    height, width = tile[0] or len(values), tile[1] or values.shape[1]
    assert result.scale.shape == (math.ceil(len(values) / height), math.ceil(values.shape[1] / width))
    for (i, j), scale in np.ndenumerate(result.scale.double().numpy()):
        block = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
        needed = max(np.abs(values[block]).max() / magnitudes(dtype)[-1], 2.0**-126)
        assert scale == 2.0 ** math.ceil(math.log2(needed))
        np.testing.assert_array_equal(data[block], nearest(values[block] / scale, dtype))
    assert dequantize(result, matrix.dtype).isfinite().all()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("with_nan", [False, True])
@pytest.mark.parametrize("rows", [2, 300])
def test_the_fast_decoding_reads_every_byte_as_pytorch_does(dtype, with_nan, rows):
    data = torch.arange(256, dtype=torch.uint8).view(dtype)
    keep = data.float().isfinite() | (with_nan & data.float().isnan())
    data = data.view(torch.uint8)[keep].repeat(rows, 1).view(dtype).t()
    decoded = definition.values(Quantized(data, torch.ones(1, 1), WHOLE))
    torch.testing.assert_close(decoded, data.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("scale", [None, torch.ones(1, 1)])
def test_a_value_that_is_not_finite_stays_so(bad, scale):
    matrix = torch.tensor([[1.0, bad]])
    assert not dequantize(quantize(matrix, Target(E4M3, WHOLE, scale)), torch.float32)[0, 1].isfinite()


def test_a_given_scale_saturates_and_the_amax_is_observed():
    observed = torch.full((1, 1), 2.0)
    target = Target(E4M3, WHOLE, torch.ones(1, 1), observed=observed)
    assert quantize(torch.tensor([[-3e38, 500.0, 1.0]]), target).data.float().tolist() == [[-448, 448, 1]]
    assert observed == torch.tensor(3e38)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Cast(torch.float16), "dtype must be"),
        (lambda: Cast(tile=(1, 32)), r"got \(1, 32\)"),
        (lambda: Recipe(weight=Cast(E5M2)), "only grad_output"),
        (lambda: Recipe(input=Cast(tile=SQUARE_BLOCK)), "only the weight"),
        (lambda: Recipe(input=Cast(tile=ROW), history=History()), "whole-tensor"),
        (lambda: History(length=0), "length"),
        (lambda: History(reduction="median"), "median"),
        (lambda: History(margin=-1), "margin"),
    ],
)
def test_a_recipe_that_the_hardware_cannot_run_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@given(matrices(), tiles, formats, st.sampled_from([0.0, math.inf, -math.nan]), st.booleans(), st.booleans())
def test_what_a_compiler_is_shown_gives_the_same_bits(matrix, tile, dtype, odd_one, folds, saturates):
    matrix[0, 0] = odd_one
    fold = torch.exp2(torch.arange(matrix.shape[1]) % 9 - 12.0) if folds else None
    scale = torch.full(grid_shape(matrix.shape, tile), 2.0**-9) if saturates else None

    def results():
        cast = quantize(matrix, Target(dtype, tile, scale, fold))
        return cast.data.float(), cast.scale, dequantize(cast, matrix.dtype)

    with (
        mock.patch("fp8dist.cast.definition.is_being_traced", return_value=True),
        mock.patch("fp8dist.cast.tiles.is_being_traced", return_value=True),
    ):
        shown = results()
    torch.testing.assert_close(shown, results(), rtol=0, atol=0, equal_nan=True)
