import copy
import math
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from fp8dist import convert, freeze

from ..helpers import assert_close, converted, each_recipe, error, mlp, run

calibrations = pytest.mark.parametrize("calibration", [None, [torch.ones(4, 32), (torch.ones(4, 32) * 4,)]])


@each_recipe
def test_a_frozen_model_holds_one_byte_a_weight_and_computes_the_same(recipe):
    model, x = converted(mlp(256, 512), recipe).eval(), torch.randn(20, 256)
    frozen = freeze(copy.deepcopy(model))
    assert sum(t.nbytes for t in frozen.state_dict().values()) < 1.03 * 2 * 256 * 512
    expected = {name: value for name, value in run(model, x).items() if "weight" not in name}
    assert_close(run(frozen, x), expected, 0)


@each_recipe
@calibrations
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_inference_mode_and_compile(recipe, calibration, backend):
    model, x = mlp(), torch.randn(20, 32)
    frozen = freeze(converted(model, recipe), calibration)
    expected = frozen(x)
    with torch.inference_mode():
        actual = (torch.compile(frozen, backend=backend, fullgraph=True) if backend else frozen)(x)
    assert error(actual, expected) < 1e-6
    assert error(actual, model(x)) < 0.06


@pytest.mark.slow
@calibrations
def test_inductor(calibration):
    frozen, x = freeze(converted(mlp()), calibration), torch.randn(20, 32)
    with torch.inference_mode():
        assert error(torch.compile(frozen, fullgraph=True)(x), frozen(x)) < 1e-5


def test_a_static_scale_covers_the_calibration_with_room_and_still_shows_inf():
    layer = freeze(convert(nn.Linear(2, 2)), [{"input": torch.tensor([7.0, 1.0])}, torch.ones(2)])
    assert layer.cast_input(torch.tensor([28.0, 100.0])).dequantize().tolist() == [28, 28]
    assert not layer(torch.tensor([math.inf, 0])).isfinite().any()


@each_recipe
@calibrations
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_it_saves_and_loads_through_safetensors(recipe, calibration, device, tmp_path):
    frozen, x = freeze(converted(mlp(), recipe), calibration), torch.randn(20, 32) * 10
    safetensors.torch.save_file(frozen.state_dict(), tmp_path / "model.safetensors")
    with torch.device(device):
        loaded = freeze(convert(mlp(seed=1), recipe))
    loaded.load_state_dict(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=device == "meta"
    )
    assert torch.equal(loaded(x), frozen(x))


@calibrations
def test_copies_and_dtype_changes_keep_it_frozen(calibration):
    frozen, x = freeze(converted(mlp()), calibration), torch.randn(20, 32)
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), freeze(copy.deepcopy(frozen))):
        assert torch.equal(twin(x), frozen(x))
    expected = frozen(x.half().float())
    assert error(frozen.half()(x.half()), expected) < 0.02
    assert frozen.state_dict()["0.weight"].dtype == torch.float8_e4m3fn


def test_a_tied_embedding_keeps_its_precision():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    before = model[0].weight.clone()
    assert torch.equal(freeze(convert(model))[0](torch.arange(8)), before)


def test_high_precision_weights_load_into_it():
    frozen, x = freeze(converted(mlp(seed=1))), torch.randn(4, 32)
    frozen.load_state_dict(mlp().state_dict())
    assert torch.equal(frozen(x), converted(mlp())(x))


def test_mistakes_are_refused():
    state = freeze(converted(mlp())).state_dict()
    with pytest.raises(ValueError, match="call convert before freeze"):
        freeze(mlp())
    with pytest.raises(ValueError, match="at least one batch"):
        freeze(converted(mlp()), [])
    with pytest.raises(ValueError, match="not finite"):
        freeze(converted(mlp()), [torch.full((1, 32), math.nan)])
    with pytest.raises(ValueError, match="call freeze before loading"):
        converted(mlp()).load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="in this recipe"):
        freeze(converted(mlp(), "tensorwise")).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r'Missing key.*"0\.weight"'):
        freeze(converted(mlp())).load_state_dict({k: v for k, v in state.items() if k != "0.weight"})
