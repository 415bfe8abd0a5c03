import math

import torch

from fp8dist import Float8Linear, record_health

from .helpers import assert_close, converted, each_recipe, mlp, run


def test_amax_underflow_and_saturation_are_counted():
    layer = Float8Linear(4, 2, recipe="delayed")
    layer.weight.data = torch.tensor([[3.0, 1e-9, 0, 0], [1, 1, 0, 0]])
    run(layer, torch.ones(1, 4), torch.ones(1, 2))
    with record_health(layer) as health:
        run(layer, torch.tensor([[100.0, 1e-9, 0, 1]]), torch.tensor([[0.5, math.nan]]))
    assert health.summary() == {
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
    with record_health(sampled) as health:
        assert_close(run(sampled, x, call=compiled), run(model, x), 0)
    assert_close(run(sampled, x * 9, call=compiled), run(model, x * 9), 0)
    summary = health.summary()
    assert len(graphs) == 1
    assert summary["0"]["input"]["amax"] == x.abs().max()
    assert [list(casts) for casts in summary.values()] == [["input", "weight", "grad_output"]] * 2
