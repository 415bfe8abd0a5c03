"""The trainer through the CUDA path, against the ordinary CPU run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp8dist
from benchmarks.cuda_path import LeftTheCudaPath, cuda_path_on_cpu
from fp8dist.cast.operands import Target
from fp8dist.cast.quantize import quantize
from fp8dist.gemm.matmul import matmul
from fp8dist.recipe import E4M3, E5M2, ROW
from tests.library.triton_tools import interpret, needs_triton, reference
from tests.ranks import run_on_ranks
from tests.train.data.chats import write_rows
from tests.train.runs import losses, tiny_arguments, tiny_config, train_all

pytestmark = needs_triton

ROOT = Path(__file__).parents[2]
SHIPPED_SWITCHES = {
    "optimizer__name": "adamw_bf16",
    "float8__save_swiglu": True,
    "float8__head": True,
    "float8__reduce_scatter": True,
}
SHORT = {"model__n_layers": 1, "training__steps": 4, "training__global_batch": 4, "validation__interval": 0}


def _rehearse(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*torchrun, "-m", "benchmarks.rehearsal", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_rehearsal_trains_as_the_ordinary_run_does(tmp_path):
    settings = SHORT | SHIPPED_SWITCHES
    run_on_ranks(2, train_all, [tiny_config(tmp_path / "ordinary", **settings)])
    printed = _rehearse(*tiny_arguments(tmp_path / "rehearsal", **settings), "--no-hopper-cublas")
    expected = losses(tmp_path / "ordinary")
    assert expected[-1] < 0.95 * expected[0]
    assert losses(tmp_path / "rehearsal") == pytest.approx(expected, rel=0.005)
    assert "computing in torch.bfloat16" in (tmp_path / "rehearsal" / "train.log").read_text()
    assert re.search(r"\| adamw_kernel \| [1-9]", printed)


@pytest.mark.slow
@pytest.mark.parametrize("masks_documents", [True, False])
def test_a_tensor_parallel_rehearsal_of_fine_tuning_compiles_once(tmp_path, monkeypatch, masks_documents):
    pairs = [{"prompt": "q" * (1 + n % 3), "completion": "abcdefghi"[: 1 + n % 9]} for n in range(40)]
    settings = SHORT | SHIPPED_SWITCHES | {"data__path": write_rows(tmp_path / "pairs.jsonl", pairs)}
    settings["data__mask_documents"] = masks_documents
    train_all([tiny_config(tmp_path / "ordinary", **settings)])
    settings |= {
        "parallelism__tp": 2,
        "training__activation_checkpointing": "full",
        "training__micro_batch": 2,
    }
    monkeypatch.setenv("TORCH_LOGS", "recompiles")
    printed = _rehearse(*tiny_arguments(tmp_path / "rehearsal", **settings), "--training.compile", "true")
    assert losses(tmp_path / "rehearsal") == pytest.approx(losses(tmp_path / "ordinary"), rel=0.005)
    assert bool(re.search(r"\| _flash_attention_backward \| 8 ", printed)) == masks_documents
    assert "Recompiling" not in printed


def _one_layer():
    layer = fp8dist.Float8Linear(32, 16, recipe="rowwise", dtype=torch.bfloat16)
    layer(torch.randn(16, 32, dtype=torch.bfloat16, requires_grad=True)).sum().backward()


def _counts_and_refuses():
    with cuda_path_on_cpu() as calls:
        _one_layer()
        assert calls.products.total() == 3
        assert calls.launches.total() >= 3

        with reference(), pytest.raises(LeftTheCudaPath, match="cast ran in plain PyTorch"):
            _one_layer()
        e5m2 = quantize(torch.randn(16, 16), Target(E5M2, ROW))
        with pytest.raises(LeftTheCudaPath, match="emulated"):
            matmul(e5m2, e5m2, torch.bfloat16)

        # PyTorch's own CPU kernel takes this.
        data, scale = torch.zeros(16, 16, dtype=E4M3), torch.ones(())
        with pytest.raises(RuntimeError, match="column-major"):
            torch._scaled_mm(data, data, scale, scale, out_dtype=torch.bfloat16)

    with (
        cuda_path_on_cpu(hopper_cublas=False),
        pytest.raises(LeftTheCudaPath, match="a product was emulated"),
    ):
        fp8dist.Float8Linear(256, 16, recipe="blockwise")(torch.randn(16, 256))


def test_a_rehearsal_counts_its_calls_and_refuses_every_way_round_the_cuda_path():
    interpret(_counts_and_refuses)


@pytest.mark.slow
def test_a_run_without_fp8_does_not_pass_for_a_rehearsal(tmp_path):
    arguments = tiny_arguments(tmp_path / "run", **SHORT, float8__recipe="none")
    command = [sys.executable, "-m", "benchmarks.rehearsal", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Nothing was rehearsed" in done.stderr
