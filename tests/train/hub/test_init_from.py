"""What `model.init_from` decides, what it leaves to the config, and how little a resume needs of it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fp8dist_train.architecture import RopeScaling
from fp8dist_train.config import load_config
from fp8dist_train.errors import UserError
from fp8dist_train.hub.export import export
from fp8dist_train.hub.resolve import resolve
from fp8dist_train.session import open_run, train

from ..runs import checkpoint_of, log_of, losses, rows, tiny_config, train_until_signal
from .test_huggingface import TOKENS, open_export, save_reference

OLD_RUN = Path(__file__).parents[1] / "checkpoint" / "fixtures" / "run-0.1"
TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
GENERATION = {"do_sample": True, "temperature": 0.6, "eos_token_id": [256, 10]}


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_reference("hf/llama", "linear")
    Path("hf/llama/chat_template.jinja").write_text(TEMPLATE)
    Path("hf/llama/generation_config.json").write_text(json.dumps(GENERATION))
    return Path("hf/llama")


def config_from(base, run_dir="run", **options):
    return tiny_config(Path(run_dir).absolute(), model__init_from=str(base), training__steps=4, **options)


def test_an_explicit_rope_is_applied_and_the_log_says_what_was_replaced(base):
    config = config_from(base, model__rope_theta=5000.0, optimizer__lr=0, float8__recipe="none")
    with open_run(config) as (trainer, _):
        trainer.train(0)
        logits = trainer.model(TOKENS)
    stretched = json.loads((base / "config.json").read_text().replace("300.0", "5000.0"))
    (base / "config.json").write_text(json.dumps(stretched))
    torch.testing.assert_close(logits, open_export(base)(TOKENS).logits, rtol=1e-4, atol=1e-4)
    export(Path("run"), Path("out"))
    assert torch.equal(open_export("out")(TOKENS).logits, open_export(base)(TOKENS).logits)
    assert "model.dim is 48, not 128" in log_of("run")


LINEAR = RopeScaling("linear", 4.0)


@pytest.mark.parametrize(
    ("in_file", "overrides", "expected"),
    [
        ("dim = 64\nnorm_eps = 0.1", {}, (300, LINEAR, 1e-6)),
        ("dim = 64\nrope_theta = 5e5\ninit_from = 'hf/llama'", None, (5e5, LINEAR, 1e-6)),
        ("rope_theta = 7.0", {"model.dim": 48, "model.norm_eps": 0.1}, (7, LINEAR, 0.1)),
        ("", {"model.rope_scaling.kind": "none"}, (300, RopeScaling(), 1e-6)),
        ("", {"model.rope_scaling.kind": "linear"}, (300, LINEAR, 1e-6)),
        ("rope_scaling = {kind = 'llama3', factor = 4}", {}, (300, RopeScaling("llama3", 4), 1e-6)),
        ("", {"model.rope_scaling": {"kind": "linear", "factor": 8}}, (300, RopeScaling("linear", 8), 1e-6)),
        ("dim = 64\nrope_theta = 7.0", {"model.rope_theta": 300}, (300, LINEAR, 1e-6)),
        ("dim = 64\nrope_theta = 7.0", {}, "Pass --model.rope_theta 300.0 to keep"),
        ("", {"model.n_layers": 3}, "model.n_layers is 2 there, not 3"),
        ("", {"model.tie_embeddings": True}, "model.tie_embeddings is False there"),
    ],
)
def test_each_setting_is_replaced_applied_or_refused(in_file, overrides, expected, base):
    Path("mine.toml").write_text(f"[model]\n{in_file}\n")
    config = load_config(
        "mine.toml", None if overrides is None else overrides | {"model.init_from": str(base)}
    )
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            resolve(config)
    else:
        model = resolve(config).model
        assert (model.dim, model.rope_theta, model.rope_scaling, model.norm_eps) == (48, *expected)


def test_the_rope_of_another_model_is_not_inherited(base):
    Path("mine.toml").write_text("extends = 'qwen2.5-1.5b'\nmodel.init_from = 'hf/llama'")
    with pytest.raises(UserError, match=r"Pass --model\.rope_theta 300\.0 to keep"):
        resolve(load_config("mine.toml"))
    Path("long.toml").write_text("extends = 'mine.toml'\nmodel.rope_theta = 1e6")
    assert resolve(load_config("long.toml")).model.rope_theta == 1e6


def test_a_resume_and_an_export_need_the_pretrained_model_no_longer(base):
    train(config_from(base, "calm"))
    train_until_signal(config_from(base), 1)
    train_until_signal(config_from("./hf/llama/"), 2)
    moved = base.rename("moved")
    train_until_signal(config_from(moved), 3)
    shutil.rmtree(moved)
    alone = shutil.copytree(checkpoint_of("run", 3), "alone")
    train(config_from(moved))
    assert losses("run") == losses("calm")
    shutil.rmtree("run")
    assert export(Path(alone), Path("of one")) == 3
    assert open_export("of one").generation_config.temperature == 0.6
    train(config_from(moved, "new", run__start_from=alone))
    assert rows("new")[0]["loss"] == losses("calm")[3]
    assert len([path for path in Path("tokens").iterdir() if path.is_dir()]) == 1

    export(Path("new"), Path("out"))
    generation = open_export("out").generation_config
    assert {key: getattr(generation, key) for key in GENERATION} == GENERATION
    chat = [{"role": "user", "content": "hi"}]
    assert (
        transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(chat, tokenize=False)
        == "<user>hi"
    )


def test_other_weights_or_another_tokenizer_are_no_resume(base):
    train_until_signal(config_from(base), 1)
    other = shutil.copytree(base, "hf/tuned")
    weights = load_file(f"{other}/model.safetensors")
    save_file({key: values * 1.01 for key, values in weights.items()}, f"{other}/model.safetensors")
    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"model\.init_from was 'hf/llama', and is now 'hf/tuned'"):
        train(config_from(other))
    with pytest.raises(UserError, match=r"data\.tokenizer was 'hf/llama', and is now 'bytes'"):
        train(config_from(base, data__tokenizer="bytes"))


def test_another_tokenizer_brings_its_own_stop_tokens(base):
    train_until_signal(config_from(base, data__tokenizer="bytes"), 1)
    export(Path("run"), Path("out"))
    generation = open_export("out").generation_config
    assert (generation.temperature, generation.eos_token_id) == (0.6, 256)


def test_a_new_run_may_take_a_tokenizer_with_the_same_vocabulary(base):
    train_until_signal(config_from(base), 1)
    chat = transformers.AutoTokenizer.from_pretrained(base, eos_token="Ċ")
    chat.save_pretrained("chat")
    train(config_from(base, "new", run__start_from=checkpoint_of("run", 1), data__tokenizer="chat"))
    export(Path("new"), Path("out"))
    assert open_export("out").generation_config.eos_token_id == chat.eos_token_id == ord("\n")


@pytest.mark.parametrize("in_a_new_folder", [False, True])
def test_a_run_of_release_0_1_goes_on_with_the_same_losses(in_a_new_folder, tmp_path, monkeypatch):
    """That release wrote the folder, and the losses of the whole run. The base model is gone."""
    monkeypatch.chdir(shutil.copytree(OLD_RUN, tmp_path / "old"))
    expected = json.loads(Path("expected.json").read_text())
    new = {"run.dir": "new", "run.start_from": checkpoint_of("run", 2)} if in_a_new_folder else {}
    config = load_config("run.toml", new)
    train(config)
    assert [row["loss"] for row in rows(config.run.dir)[-4:]] == pytest.approx(expected[2:], rel=1e-3)


@pytest.mark.parametrize("is_same_model", [True, False])
def test_a_run_of_release_0_1_gets_the_generation_config_that_it_did_not_keep(
    is_same_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(OLD_RUN, tmp_path / "old"))
    config = load_config("run.toml", {"training.steps": 3})
    base = Path(shutil.copytree("run/huggingface", config.model.init_from))
    (base / "generation_config.json").write_text(json.dumps(GENERATION))
    if not is_same_model:
        other = json.loads((base / "config.json").read_text()) | {"num_hidden_layers": 7}
        (base / "config.json").write_text(json.dumps(other))
    export(Path("run"), Path("as it was"))
    train(config)
    shutil.rmtree(base)
    export(Path("run"), Path("resumed"))
    for folder in ("as it was", "resumed"):
        found = [json.loads(path.read_text()) for path in Path(folder).glob("generation_config.json")]
        assert found == [GENERATION] * is_same_model
