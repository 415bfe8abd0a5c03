import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from benchmarks import gpu
from benchmarks.contenders import TINY, UNCONVERTED, Setup, build_model, random_tokens
from benchmarks.gpu_jobs import all_jobs
from benchmarks.gpu_report import summarize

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


def test_summary():
    def result(kind, width, **seconds):
        times = {name.replace("_", " "): value for name, value in seconds.items()}
        return {"kind": kind, "mode": "eager", "shape": [8, width, width], "seconds": times}

    summary = summarize(
        [
            result("linear", width, torchao_rowwise=theirs, fp8dist_rowwise=2)
            for width, theirs in ((1, 1), (2, 16))
        ]
        + [
            result("square", width, no_fp8=2, fp8dist_rowwise=ours)
            for width, ours in ((1, 1), (2, 4), (4, 1))
        ]
    )
    expected = {"geometric_mean": 2, "worst": 0.5, "shapes": 2}
    assert summary["linear eager: fp8dist rowwise over torchao rowwise"] == pytest.approx(expected)
    assert summary["square eager: fp8dist rowwise, 8 tokens"]["min_features"] == 4


@dataclass
class Job:
    action: str

    def run(self, device):
        if self.action == "hang":
            time.sleep(3600)
        raise RuntimeError("out of memory")


@pytest.mark.slow
def test_a_failure_is_recorded_and_a_hang_ends_at_the_deadline(tmp_path):
    path = tmp_path / "gpu.json"
    gpu.run([Job("fail"), Job("hang")], "cpu", time.monotonic() + 45, {"results": {}, "errors": {}}, path)
    report = json.loads(path.read_text())
    assert "out of memory" in report["errors"][str(Job("fail"))]
    assert report["not_reached"] == [str(Job("hang"))]


@pytest.mark.parametrize("only", ["eager", pytest.param("", id="all", marks=pytest.mark.slow)])
def test_small_mode_needs_only_torch_and_torchao(tmp_path, only):
    for package in ("wandb", "datasets", "pydantic", "fp8dist_train"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--small",
        "--only",
        only,
        "--output",
        tmp_path / "gpu.json",
    ]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert not report["not_reached"]
    assert report["summary"]["step eager llama-1b"]["speed-up over torchao tensorwise"] > 0
    assert report["summary"]["linear eager: fp8dist rowwise over torchao rowwise"]["shapes"] == 3
