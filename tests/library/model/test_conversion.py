import copy
import io
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fp8dist
from fp8dist import Float8Linear, convert, describe

from ..helpers import assert_close, converted, each_recipe, error, mlp, run


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_parameters_stay_frozen_tied_shared_and_trained():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(nn.Embedding(8, 8), shared, shared, nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].requires_grad_(False)
    model[4].weight = model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model)
    live_graph = model(torch.arange(8))

    assert convert(model) is model
    assert all(type(layer) is Float8Linear for layer in model[1:])
    assert model[1] is model[2] is shared
    assert model[4].weight is model[0].weight
    (model(torch.arange(8)).square().sum() + live_graph.sum()).backward()
    optimizer.step()
    changed = [not torch.equal(model[i].weight, before[i].weight) for i in range(5)]
    assert changed == [True, True, True, False, True]


def test_hooks_and_mode_are_kept():
    layer, calls = nn.Linear(8, 8).eval(), []
    layer.register_forward_pre_hook(lambda *_: calls.append("before"))
    handle = layer.register_forward_hook(lambda *_: calls.append("after"))
    layer.register_full_backward_hook(lambda *_: calls.append("backward"))
    run(convert(layer), torch.randn(2, 8))
    handle.remove()
    layer(torch.randn(2, 8))
    assert calls == ["before", "after", "backward", "before"]
    assert not layer.training


def test_subclasses_and_parents_that_read_the_weight_compute_what_they_did(caplog):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    model = nn.Sequential(
        Doubling(32, 32), normed, nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)
    )
    fp8, x = converted(model), torch.randn(2, 9, 32)
    assert "'0', which is a Doubling" in caplog.text
    assert describe(fp8).startswith("2 of 5")
    assert error(fp8(x), model(x)) < 0.03
    with torch.no_grad():
        assert error(fp8.eval()(x), model.eval()(x)) < 0.03


def blocks():
    return nn.ModuleDict({"blocks": nn.ModuleList([mlp() for _ in range(3)]), "lm_head": nn.Linear(32, 4)})


def test_the_user_sees_which_layers_are_left_out_and_why():
    model = convert(blocks(), skip=["blocks.1", "*.2.0"], min_features=16)
    assert describe(model).splitlines() == [
        "3 of 7 linear layers run in FP8",
        "  blocks.*.* (3 layers): FP8, rowwise",
        "  blocks.*.* (2 layers): left out: matches the skip pattern 'blocks.1'",
        "  blocks.2.0: left out: matches the skip pattern '*.2.0'",
        "  lm_head: left out: has fewer than 16 inputs or outputs",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["lm_head", "lm-head"]}, "'lm-head' matches no module"),
        ({"recipe": {"attention.*": "rowwise"}}, r"'attention\.\*' matches no module"),
        ({"recipe": "row"}, "unknown recipe 'row'"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = blocks()
    with pytest.raises(ValueError, match=message):
        convert(model, **options)
    assert describe(model).startswith("0 of 7")


def test_different_recipes_for_different_layers():
    model = convert(blocks(), {"blocks.0": "delayed", "blocks.*": "blockwise"})
    convert(model, "tensorwise", skip="blocks")
    recipes = [model.blocks[0][0].recipe, model.blocks[1][2].recipe, model.lm_head.recipe]
    assert recipes == [fp8dist.RECIPES[name] for name in ("delayed", "blockwise", "tensorwise")]


def test_converting_twice_works_unless_it_would_change_the_recipe():
    model, x = converted(mlp()), torch.randn(4, 32)
    expected = run(model, x)
    assert_close(run(convert(model), x), expected, 0)
    with pytest.raises(ValueError, match="'0' is already converted, with the rowwise recipe"):
        convert(model, "tensorwise")


@each_recipe
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_carries_on_alone(recipe, duplicate):
    model, x = converted(mlp(), recipe), torch.randn(20, 32)
    run(model, x)
    twin, bystander = duplicate(model), duplicate(model)
    run(bystander, x * 1000)
    assert_close(run(twin, x * 20), run(model, x * 20), 0)


@each_recipe
def test_meta_init_and_moves(recipe):
    with torch.device("meta"):
        model = convert(mlp(), recipe)
    model.to_empty(device="cpu").load_state_dict(mlp().state_dict())
    x = torch.randn(20, 32, dtype=torch.bfloat16)
    assert_close(run(model.to(torch.bfloat16), x), run(converted(mlp().bfloat16(), recipe), x), 0)
    assert model.to("meta")[0].weight.is_meta


@each_recipe
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_state_dict_is_the_unconverted_models(recipe, tmp_path):
    model = converted(mlp(), recipe)
    run(model, torch.randn(4, 32))
    state, buffer = model.state_dict(), io.BytesIO()
    assert all(type(value) is torch.Tensor for value in state.values())
    torch.save(state, buffer)
    dcp.save(state, checkpoint_id=tmp_path)
    from_dcp = mlp(seed=1).state_dict()
    dcp.load(from_dcp, checkpoint_id=tmp_path)
    assert b"fp8dist" not in buffer.getvalue()
    from_safetensors = safetensors.torch.load(safetensors.torch.save(state))
    for loaded in (torch.load(io.BytesIO(buffer.getvalue())), from_safetensors, from_dcp):
        plain, back = mlp(seed=2), converted(mlp(seed=3), recipe)
        plain.load_state_dict(loaded)
        back.load_state_dict(plain.state_dict())
        torch.testing.assert_close(back.state_dict(), state, rtol=0, atol=0)


def test_the_library_imports_neither_the_trainer_nor_its_dependencies():
    unwanted = {"fp8dist_train", "pydantic", "wandb", "transformers"}
    script = f"import sys, fp8dist; print({unwanted} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
