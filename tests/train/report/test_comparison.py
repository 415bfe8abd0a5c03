import json
import re

import pytest

from fp8dist_train.cli import main
from fp8dist_train.report.comparison import read_runs
from fp8dist_train.report.plot import health_figure, loss_figure

SOUND = [5.4, 4.0, 3.2, 2.9, 2.7, 2.6, 2.55, 2.5]


def logged(folder, losses, lr=0.001, **in_each_row):
    folder.mkdir()
    rows = ({"step": step, "loss": loss, **in_each_row} for step, loss in enumerate(losses, 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"run": {"dir": str(folder)}, "optimizer": {"lr": lr, "eps": 1e-8}}
    (folder / "run.json").write_text(json.dumps({"id": "0", "config": config, "data_fingerprint": "0"}))
    return folder


@pytest.mark.parametrize(
    ("losses", "diverged_at"),
    [
        ([5.4, 4.0, 1522.0, 3e38], 3),
        ([5.4, 4.0, 3.0, None, None], 4),
        ([5.4, *[1522.0] * 99], 2),
        ([None, None], 1),
        ([5.4, 4.0, 1522.0, None, 3.5, 1e9, 3.0, 2.8], None),
        ([5.4], None),
    ],
)
def test_a_wild_run_leaves_the_others_readable(losses, diverged_at, tmp_path):
    runs = read_runs([logged(tmp_path / "wild", losses), logged(tmp_path / "sound", SOUND)])
    assert [run.diverged_at for run in runs] == [diverged_at, None]
    whole, late = loss_figure(runs).axes
    assert whole.get_ylim() == pytest.approx((2.5, 5.4), abs=0.2)
    assert 2 < late.get_ylim()[0] < 2.5 < 2.7 < late.get_ylim()[1] < 6
    assert ("diverged" in whole.get_legend().get_texts()[0].get_text()) == bool(diverged_at)


@pytest.mark.parametrize(
    "losses", [[0.4, 0.01, 0.3, 0.02, 0.9], [0.9, 0.4, 0.3, 0.5, 2.6, 2.2], [0.0, *SOUND, 0.0, *SOUND[3:]]]
)
def test_noise_a_hard_batch_or_one_with_no_counted_token_is_no_divergence(losses, tmp_path):
    (run,) = read_runs([logged(tmp_path / "tuned", losses)])
    assert run.diverged_at is None


def test_a_lasting_rise_and_what_the_trainer_called_exploded_are_divergence(tmp_path):
    risen = logged(tmp_path / "risen", SOUND + [7.0] * 5)
    blank = logged(tmp_path / "blank", SOUND)
    with (blank / "metrics.jsonl").open("a") as metrics:
        metrics.write(json.dumps({"step": 9, "loss": 5.549, "exploded": True}))
    assert [run.diverged_at for run in read_runs([risen, blank])] == [9, 9]


def test_a_run_with_no_finite_value_is_drawn(tmp_path):
    assert main(["plot", str(logged(tmp_path / "lost", [None], skipped="the loss"))]) == 0
    figure = health_figure("lost", [{"step": 1, "layers": {"qkv": {"input": {"amax": None}}}}])
    figure.draw_without_rendering()


def test_the_table_has_results_and_the_settings_that_differ(tmp_path, capsys):
    sound = logged(tmp_path / "sound", SOUND, tokens_per_second=1234.4, validation_loss=2.6)
    wild = logged(tmp_path / "wi\nld", [5.4, 1522.0], lr=1.0)
    assert main(["plot", str(sound), str(wild)]) == 0
    assert [re.split("  +", line) for line in capsys.readouterr().out.splitlines()[:3]] == [
        ["run", "step", "loss", "best validation", "tokens/s", "skipped", "diverged", "optimizer.lr"],
        ["sound", "8", "2.5000", "2.6000", "1,234", "0", "no", "0.001"],
        [r"wi\nld", "2", "1522.0", "-", "-", "0", "at step 2", "1.0"],
    ]
