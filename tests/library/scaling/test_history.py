"""Delayed scaling on one process."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8dist
from fp8dist import Float8Linear, History, history_state_dict, load_history_state_dict

from ..helpers import assert_close, converted, error, mlp, run
from ..triton_tools import KernelLaunches, needs_triton


def delayed(**settings):
    return dataclasses.replace(fp8dist.RECIPES["delayed"], history=History(**settings))


def step(layer, amax, grad_amax=1.0):
    """Returns the scale that the input was cast with."""
    cast = layer.cast_input(torch.tensor([[amax, 0.0]]))
    layer(cast).backward(torch.full((1, 2), grad_amax))
    return cast.scale.item()


@given(
    st.lists(st.integers(1, 255).map(float), min_size=1, max_size=8),
    st.integers(1, 4),
    st.sampled_from(["max", "mean", "most_recent"]),
    st.integers(0, 3),
)
def test_a_scale_follows_from_the_earlier_amaxes(amaxes, length, reduction, margin):
    layer = Float8Linear(2, 2, recipe=delayed(length=length, reduction=reduction, margin=margin))
    for index, amax in enumerate(amaxes):
        earlier = amaxes[max(index - length, 0) : index]
        if earlier:
            reduced = {"max": max(earlier), "mean": sum(earlier) / len(earlier), "most_recent": earlier[-1]}
        covered = reduced[reduction] * 2**margin if earlier else amax
        assert step(layer, amax) == 2.0 ** math.ceil(math.log2(covered / 448))


@pytest.mark.parametrize("bad", [math.inf, math.nan, 0.0])
def test_an_unusable_amax_is_left_out(bad):
    layer = Float8Linear(2, 2, recipe=delayed(length=3))
    for amaxes in [(bad, bad), (2.0, 4.0), (bad, 8.0), (1.0, bad), (1.0, 1.0)]:
        step(layer, *amaxes)
    inputs, grads = history_state_dict(layer)["amax_history"].tolist()
    assert inputs == [1, 1, 2]
    assert grads == [1, 8, 4]


def test_a_history_resumes_bit_for_bit():
    model, resumed, x = converted(mlp(), "delayed"), converted(mlp(), "delayed"), torch.randn(20, 32)
    run(model, x)
    load_history_state_dict(resumed, history_state_dict(model))
    expected = run(model, x * 50)
    assert_close(run(resumed, x * 50), expected, 0)
    assert error(run(converted(mlp(), "delayed"), x * 50)["output"], expected["output"]) > 0.5
    assert history_state_dict(converted(mlp())) == {}


def test_on_another_number_of_ranks_the_first_step_uses_the_current_amax():
    layer, resumed = (Float8Linear(2, 2, recipe=delayed(length=2, margin=0)) for _ in range(2))
    step(layer, 448.0)
    load_history_state_dict(resumed, history_state_dict(layer) | {"layout": torch.tensor(4)})
    assert [step(resumed, 7.0), step(resumed, 7.0)] == [1 / 64, 1]


def test_a_history_that_does_not_fit_is_refused():
    state = history_state_dict(converted(mlp(), delayed(length=4)))
    with pytest.raises(ValueError, match=r"should have shape \(2, 32\), got \(2, 4\)"):
        load_history_state_dict(converted(mlp(), "delayed"), state)
    with pytest.raises(ValueError, match=r"2\.amax_history"):
        load_history_state_dict(converted(mlp(), delayed(length=4), skip="2"), state)


@needs_triton
def test_after_the_first_step_a_cast_reads_its_tensor_once():
    layer = Float8Linear(512, 256, device="meta", dtype=torch.bfloat16, recipe="delayed")
    x, reads = torch.empty(1024, 512, device="meta", dtype=torch.bfloat16, requires_grad=True), []
    for _ in range(2):
        with KernelLaunches() as launches:
            layer(x).backward(x.new_empty(1024, 256))
        shapes = [t.shape for _, read, _ in launches.calls for t in read if t.dtype == torch.bfloat16]
        reads.append((shapes.count((1024, 512)), shapes.count((1024, 256))))
    assert reads == [(2, 2), (1, 1)]
