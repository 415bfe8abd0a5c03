import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.contenders import TINY, UNCONVERTED, Setup, build_model, random_tokens
from benchmarks.gpu_jobs import OURS, PEER, PEER_FP32, PEERS, all_jobs
from benchmarks.gpu_report import summarize
from benchmarks.gpu_schedule import run_jobs

ROOT = Path(__file__).parents[2]


def test_the_plain_llama_computes_what_the_fused_one_does():
    plain, fused = (
        build_model(Setup(UNCONVERTED, fused), TINY, "cpu", torch.float32, torch.float32)
        for fused in (False, True)
    )
    ours, theirs = fused.blocks[0], plain.blocks[0]
    with torch.no_grad():
        by_kv_head = [
            layer.weight.mul_(8).view(TINY.n_kv_heads, -1, TINY.dim)
            for layer in (theirs.q, theirs.k, theirs.v)
        ]
        ours.attention.qkv.weight.copy_(torch.cat(by_kv_head, 1).flatten(0, 1))
        ours.attention.out.weight.copy_(theirs.out.weight)
        ours.feed_forward.gate_up.weight.copy_(
            torch.stack([theirs.gate.weight, theirs.up.weight], 1).flatten(0, 1)
        )
        ours.feed_forward.down.weight.copy_(theirs.down.weight)
        fused.embedding.weight.copy_(plain.embedding.weight)
        fused.head.weight.copy_(plain.head.weight)
    tokens = random_tokens(TINY, 2, 16, "cpu")
    for model in (plain, fused):
        model(tokens[:, :-1], tokens[:, 1:]).backward()
    torch.testing.assert_close(fused.embedding.weight.grad, plain.embedding.weight.grad)


def test_job_names_are_distinct_and_every_recipe_is_timed():
    names = [str(job) for job in all_jobs(small=False)]
    assert len(set(names)) == len(names)
    for recipe in ("tensorwise", "rowwise", "blockwise", "delayed"):
        for section in ("linear eager", "linear compiled", "step compiled"):
            assert any(name.startswith(section) and f"fp8dist {recipe}" in name for name in names)


def test_summary_of_linears():
    def result(kind, contender, seconds):
        shapes = [[8, 2**i, 2**i] for i in range(len(seconds))]
        return {"kind": kind, "mode": "eager", "contender": contender, "shapes": shapes, "seconds": seconds}

    summary = summarize(
        [
            result("linear", "torchao rowwise", [1, 16]),
            result("linear", "fp8dist rowwise", [2, 2]),
            result("square", "no fp8", [2, 2, 2]),
            result("square", "fp8dist rowwise", [1, 4, 1]),
        ]
    )
    expected = {"geometric_mean": 2, "worst": 0.5, "shapes": 2}
    assert summary["linear eager: fp8dist rowwise over torchao rowwise"] == pytest.approx(expected)
    assert summary["square eager: fp8dist rowwise, 8 tokens"]["min_features"] == 4


def test_summary_takes_torchaos_fastest_and_its_smallest():
    small, fused = replace(PEER, optimizer="8-bit"), Setup(PEER.linears, fused=True)
    common = {"kind": "step", "mode": "compiled", "model": "m", "tokens_per_second": 1}
    figures = {OURS: (2, 10), PEER_FP32: (5, 80), PEER: (4, 50), small: (6, 20), fused: (3, 40)}
    summary = summarize(
        [common | {"setup": str(setup), "seconds": s, "peak_bytes": b} for setup, (s, b) in figures.items()]
    )["step compiled m"]
    assert (summary["speed-up over torchao"], summary["fastest of torchao"]) == (
        1.5,
        f"{fused} (of 4 measured)",
    )
    assert (summary["peak memory as a share of torchao"], summary["smallest of torchao"]) == (0.5, str(small))
    assert summary["speed-up over torchao in the plain model"] == 2


@pytest.mark.parametrize(("setup", "layers"), list(zip(PEERS, (7, 8, 7, 4), strict=True)), ids=str)
def test_torchaos_set_ups_run_its_layers(setup, layers):
    from torchao.float8.float8_linear import Float8Linear

    model = build_model(setup, replace(TINY, tie_embeddings=True), "cpu", setup.weights, torch.bfloat16)
    tokens = random_tokens(TINY, 2, 16, "cpu")
    with mock.patch.object(Float8Linear, "forward", autospec=True, side_effect=Float8Linear.forward) as calls:
        model(tokens[:, :-1], tokens[:, 1:])
    assert calls.call_count == layers
    assert model.head.weight is model.embedding.weight


def _jobs_of_each_kind():
    names = [f"step compiled llama-1b: {setup}" for setup in (OURS, *PEERS, PEER_FP32)]
    names += [
        f"step compiled qwen2.5-1.5b: {OURS}",
        "linear compiled: torchao rowwise",
        "linear compiled: no fp8",
    ]
    jobs = {str(job): job for job in all_jobs(small=True)}
    return [
        jobs["linear eager: fp8dist rowwise"],
        *(pytest.param(jobs[name], marks=pytest.mark.slow) for name in names),
    ]


@pytest.mark.parametrize("job", _jobs_of_each_kind(), ids=str)
def test_a_warmed_up_job_compiles_nothing_in_its_turn(job):
    for stage in range(len(job.warm_up_bytes())):
        job.warm_up("cpu", stage)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert job.run("cpu")["seconds"]


@dataclass
class Job:
    action: str
    runs: int = 0

    def load(self):
        pass

    def warm_up_bytes(self):
        return [1]

    def warm_up(self, device, stage):
        if self.action == "crash":
            os._exit(3)

    def run(self, device):
        self.runs += 1
        if self.action == "hang":
            time.sleep(3600)
        if self.action == "crowded" and self.runs == 1:
            raise torch.OutOfMemoryError
        return os.getpid()


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_no_other_job():
    jobs = [Job(action) for action in ("crash", "crowded", "hang", "work")]
    outcomes = list(run_jobs(jobs, "cpu", time.monotonic() + 500, processes=4, job_seconds=5))
    assert [(job.action, outcome.error) for job, outcome in outcomes] == [
        ("crash", "the process ended with code 3"),
        ("hang", "no result after 5 s"),
        ("work", None),
        ("crowded", None),
        ("crash", "the process ended with code 3"),
    ]
    assert outcomes[2][1].result != outcomes[3][1].result


@pytest.mark.slow
def test_small_mode_needs_only_torch_and_torchao(tmp_path):
    for package in ("wandb", "datasets", "pydantic", "fp8dist_train"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--small",
        "--profile",
        "--output",
        tmp_path / "gpu.json",
    ]
    command += ["--only", "step eager*fp8dist", "step eager*torchao"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["summary"]["step eager llama-1b"]["speed-up over torchao"] > 0
    assert all(
        result["profile"]["kernels"]["aten::embedding"]["calls"] == 1 for result in report["results"].values()
    )
