import shutil
from pathlib import Path

import pytest
import torch

from fp8dist_train.cli import main
from fp8dist_train.errors import UserError
from fp8dist_train.session import open_run, prepare, train
from tests.ranks import run_on_ranks

from ..runs import checkpoint_of, log_of, losses, rows, tiny_arguments, tiny_config, train_until_signal

DELAYED = {"float8__recipe": "delayed"}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("old") / "run"
    train(tiny_config(run_dir, **DELAYED))
    return run_dir


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_goes_on_as_the_old_run_did_and_then_resumes_its_own(old, tmp_path):
    start = shutil.copytree(checkpoint_of(old, 2), tmp_path / "kept alone")
    before = files(start)
    config = tiny_config(tmp_path / "new", run__start_from=str(start), checkpoint__keep=1, **DELAYED)
    train_until_signal(config, 3)
    train_until_signal(config, 4)
    assert files(start) == before
    shutil.rmtree(start)
    train(config)
    for key in ("step", "loss", "lr", "tokens"):
        assert [row[key] for row in rows(tmp_path / "new")] == [row[key] for row in rows(old)[2:]]
    assert (log_of(tmp_path / "new").count("Started from"), log_of(tmp_path / "new").count("Resumed")) == (
        1,
        2,
    )


@pytest.mark.slow
def test_it_goes_on_on_other_ranks(old, tmp_path):
    run_on_ranks(2, train, tiny_config(tmp_path / "new", run__start_from=checkpoint_of(old, 2), **DELAYED))
    assert [row["loss"] for row in rows(tmp_path / "new")] == pytest.approx(losses(old)[2:], rel=5e-3)


def batches_trained_on(config, until):
    seen = []
    with open_run(config) as (trainer, resumed):

        def note(model, inputs):
            if model.training:
                seen.append(inputs[0])
                if resumed + len(seen) == until:
                    trainer.stop_signal.set()

        trainer.model.register_forward_pre_hook(note)
        trainer.train(resumed)
    return seen, trainer.batches


def test_other_data_a_longer_context_and_another_schedule(old, tmp_path):
    (tmp_path / "other.txt").write_text("".join(chr(0x4E00 + index * 37 % 5000) for index in range(9000)))
    changes = {"data__path": str(tmp_path / "other.txt"), "training__seq_len": 32, "model__rope_theta": 2e6}
    changes |= {"model__rope_scaling__kind": "linear", "model__rope_scaling__factor": 2}
    changes |= {"optimizer__decay": "constant", "training__steps": 10, "training__max_skipped_steps": 1}
    config = tiny_config(tmp_path / "new", run__start_from=checkpoint_of(old, 6), **changes)
    epochs = f"makes {4 * 8 / (27_000 // 32):.3g} epochs"
    assert epochs in prepare(config)
    first, batches = batches_trained_on(config, until=8)
    assert epochs in prepare(config)
    second, _ = batches_trained_on(config, until=10)
    assert torch.equal(torch.cat(first + second), torch.cat([batches.at(index).tokens for index in range(4)]))
    logged = rows(tmp_path / "new")
    assert logged[0]["loss"] > losses(old)[-1] + 1
    assert [(row["tokens"], row["lr"]) for row in logged] == [(6 * 128 + n * 256, 1e-2) for n in (1, 2, 3, 4)]
    assert not any(word in log_of(tmp_path / "new") for word in ("exploded", "worse", "raised"))
    assert epochs in log_of(tmp_path / "new")
    assert Path(checkpoint_of(tmp_path / "new", 8), "good").exists()


def test_another_batch_size_goes_on_at_the_same_sample(old, tmp_path):
    config = tiny_config(tmp_path / "new", run__start_from=checkpoint_of(old, 4), training__global_batch=16)
    (seen,), _ = batches_trained_on(config, until=5)
    with open_run(tiny_config(tmp_path / "plain")) as (trainer, _):
        assert torch.equal(seen, torch.cat([trainer.batches.at(index).tokens for index in (4, 5)]))


@pytest.mark.parametrize(
    ("start", "changes", "message"),
    [
        ("checkpoints/step-00000002", {"model__n_layers": 3}, "model.n_layers was 2, and is now 3"),
        ("checkpoints/step-00000002", {"optimizer__name": "adamw_bf16"}, "optimizer.name was"),
        ("checkpoints/step-00000006", {}, "Raise training.steps"),
        ("checkpoints/step-00000003", {}, "step-00000004"),
        ("checkpoints", {}, "step-00000006"),
        (".", {}, "step-00000006"),
        ("metrics.jsonl", {}, "not the folder of a checkpoint"),
    ],
)
def test_a_start_that_cannot_work_is_refused_before_any_work(start, changes, message, old, tmp_path, capsys):
    assert main(["train", *tiny_arguments(tmp_path / "new", run__start_from=old / start, **changes)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_start_is_never_ignored_for_the_checkpoints_of_another_run(old, tmp_path):
    train_until_signal(tiny_config(tmp_path / "new", run__start_from=checkpoint_of(old, 2)), 3)
    for run_dir, step in [(old, 2), (tmp_path / "new", 4), (tmp_path / "new", 7)]:
        before = files(run_dir)
        with pytest.raises(UserError, match="did not start from"):
            train(tiny_config(run_dir, run__start_from=checkpoint_of(old, step), training__steps=8))
        assert files(run_dir) == before
