"""A run that diverges fails, keeps a good checkpoint, and says how to go on. A healthy one is left alone."""

import math
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8dist_train import judge
from fp8dist_train.cli import main
from fp8dist_train.errors import RunFailed, UserError
from fp8dist_train.hub.export import export
from fp8dist_train.run.retry import Diverged
from fp8dist_train.run.watch import LossWatch
from fp8dist_train.session import open_run, train
from tests.ranks import run_on_ranks

from ..runs import (
    before_step,
    checkpoint_of,
    log_of,
    rows,
    saved_steps,
    tiny_arguments,
    tiny_config,
    train_until_signal,
)

ONE_KEPT = {"checkpoint__keep": 1, "checkpoint__interval": 1, "float8__recipe": "none"}


@pytest.fixture(scope="module")
def four_good_steps(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("good") / "run"
    train(tiny_config(run_dir, training__steps=4, **ONE_KEPT))
    assert saved_steps(run_dir) == ["4"]
    return run_dir


@pytest.fixture
def run_dir(four_good_steps, tmp_path):
    return Path(shutil.copytree(four_good_steps, tmp_path / 'my run\'s; "$x" \x1b[2J\né'))


def usable_steps(run_dir):
    return [name for name in saved_steps(run_dir) if name.isdecimal()]


def offered_arguments(capsys):
    message = capsys.readouterr().err
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {message.splitlines()[-1]}"])
    program, *arguments = os.fsdecode(words).split("\0")[:-1]
    assert program == "fp8dist"
    return message, arguments


@pytest.mark.parametrize(("lr", "steps"), [(1e12, 9), (1e6, 5), (1e6, 50), (30, 5), (30, 50)])
def test_a_ruinous_learning_rate_fails_and_the_offered_command_works(lr, steps, run_dir, capsys):
    options = ONE_KEPT | {"float8__recipe": "rowwise", "optimizer__lr": lr, "training__steps": steps}
    assert main(["train", *tiny_arguments(run_dir, **options)]) == 1
    assert usable_steps(run_dir) == ["4"]
    assert log_of(run_dir).count("Finished") == 1
    assert rows(run_dir)[-1]["step"] == min(steps, 10)
    message, arguments = offered_arguments(capsys)
    assert lr > 30 or "exploded" in message
    assert main([*arguments, f"--training.steps={min(steps, 7)}"]) == 0
    retried = rows(f"{run_dir}-retry")
    assert retried[0]["step"] == 5
    assert max(row["loss"] for row in retried) < math.log(257)


def test_a_run_that_never_had_a_good_checkpoint_is_offered_a_new_start(tmp_path, capsys):
    assert main(["train", *tiny_arguments(tmp_path / "run", optimizer__lr=1e12, **ONE_KEPT)]) == 1
    assert usable_steps(tmp_path / "run") == []
    message, arguments = offered_arguments(capsys)
    assert "start again" in message
    assert main(arguments) == 0


@pytest.mark.parametrize(("start", "signal_after"), [(None, 1), (None, 3), ("good", 1), ("ruined", 1)])
def test_ruined_weights_that_a_signal_saved_are_never_offered(start, signal_after, run_dir, tmp_path, capsys):
    options = ONE_KEPT | {"optimizer__lr": 30, "training__steps": 50, "checkpoint__interval": 0}
    step = 0
    if start == "good":
        options["run__start_from"] = checkpoint_of(run_dir, step := 4)
    elif start == "ruined":
        train_until_signal(tiny_config(tmp_path / "ruined", **options), step := 2)
        options["run__start_from"] = checkpoint_of(tmp_path / "ruined", step)
    train_until_signal(tiny_config(tmp_path / "new", **options), step + signal_after)
    assert main(["train", *tiny_arguments(tmp_path / "new", **options)]) == 1
    message, arguments = offered_arguments(capsys)
    assert ("go back to step 4" if start == "good" else "start again") in message
    assert main([*arguments, "--training.steps=6"]) == 0


def test_a_checkpoint_that_was_never_marked_is_proved_by_the_next_step(run_dir):
    Path(checkpoint_of(run_dir, 4), "good").unlink()
    with pytest.raises(RunFailed, match="go back to step 4"):
        train(tiny_config(run_dir, training__steps=9, optimizer__lr=1e12, **ONE_KEPT))
    assert usable_steps(run_dir) == ["4"]


def test_an_explosion_is_remembered_across_signals(run_dir):
    config = tiny_config(run_dir, training__steps=50, optimizer__lr=30, **ONE_KEPT)
    for step in (5, 7, 9):
        train_until_signal(config, step)
        assert saved_steps(run_dir) == ["4", str(step)]
    with pytest.raises(UserError, match=r"exploded at step 6.*--step 4 for the last good one, or --step 9"):
        export(run_dir, run_dir.parent / "out")
    assert export(run_dir, run_dir.parent / "out", step=9) == 9
    with pytest.raises(RunFailed, match=r"(?s)5 steps in a row, up to step 10.*go back to step 4"):
        train(config)
    assert [row["step"] for row in rows(run_dir) if row.keys() & {"exploded", "skipped"}] == [6, 7, 8, 9, 10]


def failure(config):
    with open_run(config) as (trainer, resumed):
        trainer.lag = 1
        with pytest.raises(Diverged) as caught:
            trainer.train(resumed)
    return caught.value.with_command(["debug", "--optimizer.lr", "30"])


@pytest.mark.slow
def test_all_ranks_stop_alike_when_they_read_outcomes_late(run_dir):
    options = ONE_KEPT | {"checkpoint__interval": 5, "float8__recipe": "delayed"}
    config = tiny_config(run_dir, training__steps=50, optimizer__lr=30, **options)
    first, second = run_on_ranks(2, failure, config, environment={"LOCAL_WORLD_SIZE": "2"})
    assert first == second
    assert "torchrun --standalone --nproc-per-node 2 -m fp8dist_train debug --run.dir" in first
    assert usable_steps(run_dir) == ["4"]


def test_a_rise_short_of_an_explosion_is_reported_and_pins_the_last_good_checkpoint(run_dir, monkeypatch):
    monkeypatch.setattr(judge, "_RAISED_STEPS_TO_WARN", 3)
    with open_run(tiny_config(run_dir, training__steps=10, **ONE_KEPT)) as (trainer, resumed):
        before_step(trainer, 1, lambda: trainer.model.register_forward_hook(lambda _, __, loss: loss + 3))
        trainer.train(resumed)
    assert saved_steps(run_dir) == ["10", "4"]
    assert "The loss has been raised for 3 steps" in log_of(run_dir)
    assert "checkpoints/step-00000004 is kept" in log_of(run_dir)


def test_hard_batches_are_no_explosion(run_dir):
    with open_run(tiny_config(run_dir, training__steps=12, **ONE_KEPT)) as (trainer, resumed):
        hard = [trainer.batches.at(step - 1).tokens for step in range(6, 13)]
        trainer.model.register_forward_hook(
            lambda _, inputs, loss: loss + 40 * any(inputs[0].equal(tokens) for tokens in hard)
        )
        trainer.train(resumed)
    assert rows(run_dir)[-1]["loss"] > 40
    assert not any(word in log_of(run_dir) for word in ("exploded", "worse", "raised"))
    assert saved_steps(run_dir) == ["12"]


@given(st.integers(0, 2**32), st.sampled_from([257, 128_256]), st.floats(0, 1.5), st.floats(0.3, 100))
def test_no_noise_in_the_batches_is_taken_for_trouble(seed, vocabulary, noise, first):
    draw = random.Random(seed)
    difficulty = [draw.lognormvariate(0, noise) for _ in range(1001)]
    watch, proofs = LossWatch.for_vocabulary(vocabulary), 0
    for step in range(1, 1001):
        level = 0.3 + first * 0.97**step
        proofs += watch.observe(
            step, level * difficulty[step], lambda at, level=level: level * difficulty[at]
        )
        assert not watch.troubled
        assert watch.raised < 50
    assert proofs > 500


@given(st.floats(1.002, 100), st.integers(1, 300))
def test_growth_at_any_pace_is_caught_before_it_passes_for_good(growth, calm_steps):
    watch, step, loss = LossWatch.for_vocabulary(128_256), 0, 2.5
    while not watch.troubled:
        step += 1
        loss *= growth if step > calm_steps else 1
        if watch.observe(step, loss, lambda _, loss=loss: loss):
            assert loss < (3.6 if calm_steps > 20 else 12.8)
    assert loss <= 2 * math.log(128_256) * growth
