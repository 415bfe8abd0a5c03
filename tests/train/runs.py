"""Tiny training runs, for the tests in this folder."""

import os
import signal
import textwrap
from pathlib import Path

from fp8dist_train.config import load_config
from fp8dist_train.report.json_lines import read_rows
from fp8dist_train.session import open_run, train

TINY = {
    "model.dim": 32,
    "model.ffn_dim": 48,
    "training.steps": 6,
    "training.seq_len": 16,
    "training.global_batch": 8,
    "training.device": "cpu",
    "optimizer.name": "adamw",
    "optimizer.lr": 1e-2,
    "optimizer.warmup_steps": 2,
    "checkpoint.interval": 2,
    "metrics.health_interval": 0,
    "metrics.peak_tflops": 1,
    "wandb.mode": "disabled",
    "run.timeout_seconds": 120,
}
TEXT, HELD_OUT = textwrap.__file__, signal.__file__


def tiny_settings(run_dir, **overrides):
    """A keyword spells a dotted key with two underscores."""
    data = {
        "run.dir": str(run_dir),
        "data.path": TEXT,
        "data.cache_dir": str(Path(run_dir).parent / "tokens"),
    }
    if str(overrides.get("data__path", TEXT)).endswith(".py"):
        data["data.format"] = "text"
    tiny = TINY
    if "model__init_from" in overrides:
        tiny = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    return tiny | data | {key.replace("__", "."): value for key, value in overrides.items()}


def tiny_config(run_dir, **overrides):
    return load_config("debug", tiny_settings(run_dir, **overrides))


def tiny_arguments(run_dir, **overrides):
    return ["debug", *(f"--{key}={value}" for key, value in tiny_settings(run_dir, **overrides).items())]


def rows(run_dir):
    return read_rows(Path(run_dir, "metrics.jsonl"))


def losses(run_dir):
    logged = rows(run_dir)
    assert [row["step"] for row in logged] == list(range(1, len(logged) + 1))
    return [row["loss"] for row in logged]


def saved_steps(run_dir):
    return sorted(
        path.name.removeprefix("step-").lstrip("0") for path in Path(run_dir, "checkpoints").iterdir()
    )


def checkpoint_of(run_dir, step):
    return str(Path(run_dir, "checkpoints", f"step-{step:08}"))


def log_of(run_dir):
    return Path(run_dir, "train.log").read_text()


def train_all(configs):
    for config in configs:
        train(config)


def before_step(trainer, step, action):
    """Calls `action` as the optimizer of `trainer` is about to take its `step`-th step in this process."""
    taken = []

    def hook(*_):
        taken.append(None)
        if len(taken) == step:
            action()

    trainer.optimizer.register_step_pre_hook(hook)


def train_until_signal(config, last_step, number=signal.SIGTERM, rank=0):
    with open_run(config) as (trainer, resumed):
        if trainer.job.rank == rank:
            before_step(trainer, last_step - resumed, lambda: os.kill(os.getpid(), number))
        trainer.train(resumed)
