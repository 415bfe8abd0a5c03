"""The scripts and the installed command, as real processes."""

import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path

import pytest

from .runs import losses, rows, saved_steps, tiny_arguments

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


def run(*command, timeout=400, **options):
    options.setdefault("env", ENVIRONMENT)
    return subprocess.run(list(map(str, command)), timeout=timeout, text=True, capture_output=True, **options)


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def slurm(tmp_path):
    """Stand-ins for SLURM's commands. Returns the environment of a batch job on one node."""
    write_script(
        tmp_path / "bin/srun",
        'shift; echo $$ >"$SLURM_SUBMIT_DIR/task"; SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 exec "$@"',
    )
    write_script(tmp_path / "bin/scancel", 'kill -s "${1#--signal=}" "$(<"$SLURM_SUBMIT_DIR/task")"')
    write_script(
        tmp_path / "bin/scontrol",
        '[[ $1 == show ]] && echo 127.0.0.1 || echo "$@" >>"$SLURM_SUBMIT_DIR/requeued"',
    )
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here", "SLURM_SUBMIT_DIR": str(tmp_path)}
    return ENVIRONMENT | job | {"PATH": f"{tmp_path / 'bin'}:{ENVIRONMENT['PATH']}"}


@pytest.mark.parametrize(("status", "attempts"), [(0, 1), (1, 3)])
def test_slurm_requeues_a_failure_a_few_times_and_a_finished_run_never(status, attempts, slurm, tmp_path):
    write_script(
        tmp_path / "bin/python", f'printf "%s\\n" "$@" >"$SLURM_SUBMIT_DIR/arguments"; exit {status}'
    )
    (tmp_path / "requeued").touch()
    text = "a b; $(touch x) 'c'"
    statuses = [run(ROOT / "launch/slurm.sh", "debug", text, env=slurm).returncode for _ in range(attempts)]
    assert statuses == [0] * (attempts - 1) + [status]
    assert (tmp_path / "requeued").read_text() == "requeue 7\n" * (attempts - 1)
    assert (tmp_path / "arguments").read_text().splitlines() == ["-m", "fp8dist_train", "debug", text]


def test_slurm_asks_for_whole_nodes_and_all_their_memory():
    # sbatch reads directives up to the first line that is no comment.
    header = takewhile(lambda line: line.startswith("#"), (ROOT / "launch/slurm.sh").read_text().splitlines())
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(header)


@pytest.mark.slow
def test_slurm_saves_and_requeues_before_the_time_limit_and_then_resumes(slurm, tmp_path):
    run_dir = tmp_path / "run"
    command = [
        ROOT / "launch/slurm.sh",
        *tiny_arguments(run_dir, training__steps=5000, checkpoint__interval=0),
    ]
    with subprocess.Popen(command, env=slurm) as job:
        wait_for(lambda: (run_dir / "metrics.jsonl").exists() and rows(run_dir))
        job.send_signal(signal.SIGUSR1)
    step = len(losses(run_dir))
    assert (job.returncode, saved_steps(run_dir)) == (0, [str(step)])
    resumed = run(*command, f"--training.steps={step + 1}", env=slurm)
    assert f"Resumed from step {step}" in resumed.stdout
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"


def test_run_sh_installs_once_and_passes_its_arguments_on(tmp_path):
    venv = tmp_path / "my venv"
    write_script(venv / "bin/activate", f'VIRTUAL_ENV="{venv}"; PATH="{venv}/bin:$PATH"')
    write_script(venv / "bin/python", f'[[ $2 == pip ]] && echo "$@" >>"{venv}/installs" || echo 2')
    write_script(venv / "bin/torchrun", 'printf "%s\\n" "$@"')
    for _ in range(2):
        result = run(
            ROOT / "launch/run.sh", "--run.dir", "a b", env=ENVIRONMENT | {"FP8DIST_VENV": str(venv)}
        )
        assert result.stdout.splitlines()[-5:] == ["-m", "fp8dist_train", "debug", "--run.dir", "a b"]
    assert (venv / "installs").read_text() == "-m pip install --editable .\n"


def test_the_model_and_its_step_import_with_torch_alone():
    modules = ", ".join(
        f"fp8dist_train.{name}" for name in ("model", "step", "optimizer", "initialize", "parallelize")
    )
    result = run(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)", check=True)
    heavy = {"pydantic", "wandb", "datasets", "pyarrow", "transformers", "matplotlib", "safetensors"}
    assert not heavy & set(result.stdout.split())


@pytest.mark.slow
def test_a_wheel_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("fp8dist", "train", "configs"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source, check=True)
    shutil.rmtree(source)
    assert (site / "fp8dist_train/configs/debug.toml").is_file()
    environment = ENVIRONMENT | {"PYTHONPATH": str(site)}
    result = run(
        site / "bin/fp8dist", "train", *tiny_arguments(tmp_path / "run"), cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert len(losses(tmp_path / "run")) == 6


@pytest.mark.slow
def test_torchrun_carries_on_after_kills():
    arguments = ["--kills=3", "--seed=1", "--wandb.mode=disabled", "--training.device=cpu", "--model.dim=32"]
    result = run(sys.executable, ROOT / "benchmarks/faults.py", *arguments, timeout=580)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "one rank" in result.stdout
    assert "the whole job" in result.stdout
