import dataclasses
import sys

import pytest
import torch

from benchmarks import cpu, data_pipeline, memory
from benchmarks.contenders import Setup, random_tokens, shipped_shape
from benchmarks.counting import Traffic, held_bytes
from fp8dist_train.data import DataConfig
from tests.library.triton_tools import needs_triton

PEER, OURS = Setup("torchao tensorwise", fused=False), Setup("fp8dist rowwise", fused=True)
SHAPE = dataclasses.replace(shipped_shape("llama-1b"), n_layers=2)
TOKENS = random_tokens(SHAPE, 8, 2048, "meta")


def test_the_counters_agree_with_arithmetic():
    x, row = torch.empty(10, 20, device="meta"), torch.empty(20, device="meta")
    with Traffic() as traffic:
        (x + row.expand(10, 20)).relu_().copy_(x).t() @ x
    assert traffic.bytes == {"add": 800 + 80 + 800, "relu_": 1600, "copy_": 1600}
    assert held_bytes([x, x[:2], row], apart_from=[row[1:]]) == 800


@needs_triton
def test_state_bytes():
    assert memory.state_bytes_per_parameter(PEER, SHAPE) == pytest.approx(16)
    # In 8 bits, each 256 values of a moment share an fp32 scale.
    for optimizer, expected in (("bf16", 8), ("8-bit", 2 + 2 + 2 * (1 + 4 / 256))):
        compact = dataclasses.replace(PEER, optimizer=optimizer)
        assert memory.state_bytes_per_parameter(compact, SHAPE) == pytest.approx(expected, rel=1e-3)
    assert memory.state_bytes_per_parameter(OURS, SHAPE) == pytest.approx(8)


@needs_triton
def test_saved_bytes():
    saved = memory.saved_bytes_per_block(PEER, SHAPE, TOKENS)
    # In bf16: four feed-forward activations; the norms' inputs and outputs, q, attention's output; k and v.
    assert saved / (8 * 2048) == pytest.approx(2 * (4 * 8192 + 6 * 2048 + 2 * 512), rel=0.01)
    assert memory.saved_bytes_per_block(OURS, SHAPE, TOKENS) < 0.75 * saved
    assert memory.saved_bytes_per_block(dataclasses.replace(OURS, lean=True), SHAPE, TOKENS) < saved / 2


@needs_triton
def test_a_step_moves_under_half_of_torchaos_bytes():
    ours, theirs = (memory.step_traffic(setup, SHAPE, TOKENS) for setup in (OURS, PEER))
    assert ours["adamw_kernel"]
    assert ours.total() < theirs.total() / 2


@pytest.mark.parametrize("section", [cpu.time_steps, cpu.time_many_layers, cpu.time_inference])
def test_cpu_benchmark_runs(section, capsys):
    section(small=True)
    assert capsys.readouterr().out.count("\n| ") >= 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_data_benchmark_runs(tmp_path):
    data_pipeline.write_corpus(tmp_path / "a.jsonl", 0.1)
    assert (
        data_pipeline.measure(DataConfig(path=str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path)))["tokens"]
        > 1e5
    )
