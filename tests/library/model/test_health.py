import math

import pytest
import torch

from fp8dist import Float8Linear, record_health
from fp8dist.model import health
from fp8dist_train.architecture import Architecture
from fp8dist_train.config import flatten
from fp8dist_train.model import Llama

from ..helpers import assert_close, converted, each_recipe, mlp, run


def test_amax_underflow_and_saturation_are_counted():
    layer = Float8Linear(4, 2, recipe="delayed")
    layer.weight.data = torch.tensor([[3.0, 1e-9, 0, 0], [1, 1, 0, 0]])
    run(layer, torch.ones(1, 4), torch.ones(1, 2))
    with record_health(layer) as sample:
        run(layer, torch.tensor([[100.0, 1e-9, 0, 1]]), torch.tensor([[0.5, math.nan]]))
    assert sample.summary() == {
        "": {
            "input": {"amax": 100, "underflow": 1 / 3, "saturated": 1 / 4},
            "weight": {"amax": 3, "underflow": 1 / 4, "saturated": 0},
            "grad_output": {"amax": math.inf, "underflow": 0, "saturated": 0},
        }
    }


@each_recipe
def test_sampling_changes_neither_the_result_nor_the_compiled_graph(recipe):
    model, sampled, x = converted(mlp(), recipe), converted(mlp(), recipe), torch.randn(20, 32)
    graphs = []
    compiled = torch.compile(
        sampled, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    assert_close(run(sampled, x, call=compiled), run(model, x), 0)
    with record_health(sampled) as sample:
        assert_close(run(sampled, x, call=compiled), run(model, x), 0)
    assert_close(run(sampled, x * 9, call=compiled), run(model, x * 9), 0)
    summary = sample.summary()
    assert len(graphs) == 1
    assert summary["0"]["input"]["amax"] == x.abs().max()
    assert [list(casts) for casts in summary.values()] == [["input", "weight", "grad_output"]] * 2


@each_recipe
def test_figures_taken_in_bands_equal_those_of_the_whole(recipe, monkeypatch):
    # The trainer's model casts from every kind of source. Bands of 5 rows end inside its sequences.
    shape = Architecture(dim=160, n_layers=1, n_heads=4, n_kv_heads=2, ffn_dim=144, vocab_size=64)
    original, tokens = Llama(shape, save_swiglu_in_fp8=True), torch.randint(64, (3, 47))
    for parameter in original.parameters():
        parameter.data = torch.randn_like(parameter) * 2.0 ** torch.randint(-24, 0, parameter.shape)
    summaries = []
    for smallest_band in (1 << 30, 1):
        monkeypatch.setattr(health, "_SMALLEST_BAND", smallest_band)
        model = converted(original, recipe)
        (model(tokens, tokens) / 9).backward()
        with record_health(model) as sample:
            model(tokens, tokens).backward()
        summaries.append(flatten(sample.summary()))
    whole, banded = summaries
    assert banded == pytest.approx(whole, rel=1e-5, abs=0)
    assert whole["blocks.0.attention.qkv.input.underflow"] > 0
    assert (whole["blocks.0.attention.qkv.grad_output.saturated"] > 0) == (recipe == "delayed")
