import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8dist_train import config as configuration
from fp8dist_train import session
from fp8dist_train.cli import main
from fp8dist_train.config import load_config
from fp8dist_train.config_files import shipped_configs
from fp8dist_train.errors import UserError
from fp8dist_train.hub.resolve import resolve
from fp8dist_train.run.build import build_model
from fp8dist_train.run.layout import choose_layout

from .runs import losses, tiny_arguments


@pytest.mark.parametrize(
    ("name", "ranks", "parameters"),
    [  # As their publishers count them.
        ("llama-1b", 1, 1_235_814_400),
        ("llama-3b", 1, 3_212_749_824),
        ("qwen2.5-1.5b", 1, 1_543_714_304),
        ("llama-8b", 8, 8_030_261_248),
        ("llama-70b", 512, 70_553_706_496),
    ],
)
def test_shipped_configs_have_the_published_sizes(name, ranks, parameters):
    config = resolve(load_config(name))
    assert choose_layout(config, ranks).ranks == ranks
    assert sum(parameter.numel() for parameter in build_model(config).parameters()) == parameters


def test_a_config_saved_on_windows_is_the_same_config(tmp_path):
    path = tmp_path / "my config.toml"
    path.write_bytes(shipped_configs()["debug"].read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(path) == load_config("debug")


def test_a_config_extends_another_key_by_key(tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "base.toml").write_text(
        "extends = 'debug'\n[run]\ndir = '/shared/base'\n[float8]\nskip = ['a', 'b']\n"
        "[model.rope_scaling]\nkind = 'linear'\nfactor = 2\n[optimizer]\nlr = 1\n"
    )
    child = tmp_path / "sweep" / "long.toml"
    child.write_text("extends = '../base.toml'\nfloat8.skip = ['c']\nmodel.rope_scaling.factor = 4\n")
    expected = {"float8.skip": ["c"], "model.rope_scaling.kind": "linear", "model.rope_scaling.factor": 4}
    expected |= {"optimizer.lr": 1, "training.steps": 3, "run.dir": "/shared/long"}
    assert load_config(child, {"training.steps": 3}) == load_config("debug", expected)


def test_an_extending_config_has_a_run_folder_of_its_own(tmp_path):
    path = tmp_path / "low-lr.toml"
    path.write_text("extends = 'debug'")
    assert load_config(path).run.dir == "runs/low-lr"
    assert load_config(path, {"run.dir": "given"}).run.dir == "given"
    path.write_text("extends = 'debug'\nrun.dir = 'runs/debug'")
    assert load_config(path) == load_config("debug")


def test_a_config_named_like_its_base_does_not_take_its_folder(tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "base.toml").write_text("extends = 'debug'")
    for name in ("base", "debug"):
        (tmp_path / "sweep" / f"{name}.toml").write_text("extends = '../base.toml'")
        assert load_config(tmp_path / "sweep" / f"{name}.toml").run.dir == f"runs/{name}-extended"


@pytest.mark.parametrize(
    ("folder", "message"), [("file/run", "is not a folder"), ("new/run", "cannot write in")]
)
def test_a_run_folder_that_cannot_be_written_is_refused_before_the_data_is_read(
    folder, message, tmp_path, monkeypatch, capsys
):
    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # Permissions do not bind root.
    assert main(["train", *tiny_arguments(tmp_path / folder)]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_overrides_take_the_type_of_their_setting(monkeypatch):
    seen = []
    monkeypatch.setattr(session, "train", seen.append)
    arguments = (
        "--training.steps=7 --run.dir 007 --float8.recipe none --training.compile true --optimizer.lr 1e-5"
    )
    arguments += ' --float8.skip ["blocks.0.*"] --model.rope_scaling.kind linear --data.path [a].txt'
    assert main(["train", "debug", *arguments.split()]) == 0
    (config,) = seen
    assert (config.training.steps, config.run.dir, config.training.compile) == (7, "007", True)
    assert (config.float8.recipe, config.float8.skip, config.optimizer.lr) == ("none", ["blocks.0.*"], 1e-5)
    assert (config.model.rope_scaling.kind, config.model.dim, config.data.path) == ("linear", 128, "[a].txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--training.step 3", "training.step: no such setting; did you mean training.steps?"),
        ("--training.lr 3", "did you mean optimizer.lr?"),
        ("--model.dimm 3", "did you mean model.dim?"),
        ("--model.rope_scaling.type linear", "model.rope_scaling.type: no such setting"),
        ("--trainig.steps 3", "did you mean training?"),
        ("--steps 3", "did you mean training.steps?"),
        ("training.steps=3", "A setting is --section.key VALUE"),
        ("--training.steps 0", "training.steps: Input should be greater than 0"),
        ("--optimizer.lr nan", "optimizer.lr: Input should be a finite number"),
        ("--model.rope_theta inf", "model.rope_theta: Input should be a finite number"),
        ("--float8.recipe fp8", "choose one of"),
        ('--float8.skip ["lm_head"]', "lm_head"),
        ("--model.n_kv_heads 3", "n_kv_heads (3) must divide n_heads (4)"),
        ("--parallelism.tp 2", "must equal the number of ranks"),
        ("--parallelism.async_tp true", "parallelism.async_tp: this setting was removed"),
        ("--extends debug", "extends belongs at the top of a config file"),
        ('--wandb.tags [""]', "wandb.tags.0: String should have at least 1 character"),
        ("--wandb.project team/fp8", "project takes at most 128 characters, and none of /"),
        ("--data.path /no/such/corpus.txt", "/no/such/corpus.txt"),
    ],
)
def test_bad_settings_are_refused_before_any_work(arguments, message, tmp_path, capsys):
    assert main(["train", "debug", "--run.dir", str(tmp_path / "run"), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[training\n", "line 1"),
        ("[run]".encode("utf-16"), "UTF-8"),
        (b"[training]\nsteps = true", "training.steps"),
        (b"[parallelism]\nasync_tp = false", "async_tp: this setting was removed.*Delete it"),
        (b"extends = 'bad.toml'", "circle: .*bad.toml -> .*bad.toml"),
        (b"extends = 'lama-8b'", "bad.toml extends lama-8b. Cannot read.*llama-8b"),
        (b"extends = ['debug']", "the name of one config"),
        (b"extends = 'debug'\nrun = 3", "run: Input should be"),
        (rb'run.dir = "a\u0000"', "run.dir: .*NUL"),
        (b"[run]\nextends = 'debug'", "before its first"),
        (b"[optimizer]\nlr = -1\nbeta1 = 2", "optimizer.lr.*\n.*optimizer.beta1"),
    ],
)
def test_bad_files_are_refused(text, message, tmp_path):
    (tmp_path / "bad.toml").write_bytes(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "bad.toml")


def test_a_run_folder_that_records_a_removed_setting_resumes(tmp_path):
    run_dir = tmp_path / "run"
    assert main(["train", *tiny_arguments(run_dir, training__steps=1)]) == 0
    record = json.loads((run_dir / "run.json").read_text())
    record["config"]["parallelism"]["async_tp"] = True
    (run_dir / "run.json").write_text(json.dumps(record))
    assert main(["train", *tiny_arguments(run_dir, training__steps=2)]) == 0
    assert "Resumed from step 1" in (run_dir / "train.log").read_text()
    assert len(losses(run_dir)) == 2


def test_help_explains_every_setting(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    for key, schema in configuration.settings():
        assert f"--{key} " in shown
        assert schema.get("description"), key


@settings(max_examples=200, deadline=None, derandomize=True)
@given(*(st.integers(1, most) for most in (8, 3, 2, 24, 9)))
def test_a_layout_covers_the_batch_exactly_or_is_refused(ranks, tp, replicate, batch, micro_batch):
    keys = ("parallelism.tp", "parallelism.dp_replicate", "training.global_batch", "training.micro_batch")
    config = load_config("debug", dict(zip(keys, (tp, replicate, batch, micro_batch), strict=True)))
    if tp == 3 or ranks % (tp * replicate) or batch % (ranks // tp):
        with pytest.raises(UserError, match="cannot run"):
            choose_layout(config, ranks)
    else:
        layout = choose_layout(config, ranks)
        assert layout.ranks == ranks
        assert layout.micro_batch <= micro_batch
        assert batch % (layout.dp * layout.micro_batch) == 0


def test_prepare_fills_the_cache_that_training_reads(tmp_path, capsys):
    arguments = tiny_arguments(tmp_path / "run", training__steps=1)
    assert main(["prepare", *arguments]) == 0
    assert "Tokenising" in capsys.readouterr().out
    assert main(["train", *arguments]) == 0
    assert "Tokenising" not in capsys.readouterr().out
