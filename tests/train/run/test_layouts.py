"""One config gives one loss curve, on any layout of ranks and across resumes on others."""

import signal

import pytest
import torch

from fp8dist_train.checkpoint.storage import Checkpoint, list_checkpoints
from fp8dist_train.session import open_run, train
from fp8dist_train.shards import local_shard
from tests.ranks import run_on_ranks

from ..runs import HELD_OUT, losses, rows, tiny_config, train_all, train_until_signal

TP = {"parallelism__tp": 2}
LAYOUTS = {
    "fsdp": (2, {"training__micro_batch": 2}),
    "fsdp-kept-gathered": (2, {"parallelism__reshard_after_forward": False}),
    "replicated": (2, {"parallelism__dp_replicate": 2, "training__micro_batch": 1}),
    "tp": (2, TP | {"training__activation_checkpointing": "feed_forward"}),
    "tp-whole-sequences": (2, TP | {"parallelism__sequence_parallel": False}),
    "hsdp": (4, {"parallelism__dp_replicate": 2, "training__micro_batch": 1}),
    "fsdp-tp": (4, TP | {"training__activation_checkpointing": "full", "training__micro_batch": 2}),
}
COMMON = {
    "training__steps": 4,
    "data__validation_path": HELD_OUT,
    "validation__interval": 2,
    "validation__batches": 1,
}
VARIANTS = {
    "none": COMMON | {"float8__recipe": "none", "model__tie_embeddings": True, "model__qkv_bias": True},
    "rowwise": COMMON | {"float8__recipe": "rowwise", "metrics__health_interval": 3},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    train_all(tiny_config(folder / f"{variant}-alone", **options) for variant, options in VARIANTS.items())
    for ranks in (2, 4):
        configs = [
            tiny_config(folder / f"{variant}-{name}", **options, **layout)
            for variant, options in VARIANTS.items()
            for name, (size, layout) in LAYOUTS.items()
            if size == ranks
        ]
        run_on_ranks(ranks, train_all, configs)
    return folder


def column(run_dir, key):
    return [row[key] for row in rows(run_dir) if key in row]


def final_state(run_dir):
    checkpoint = Checkpoint(list(list_checkpoints(run_dir / "checkpoints").values())[-1])
    state = {name: torch.empty(stored.shape) for name, stored in checkpoint.tensors.items()}
    checkpoint.load_into({name: local_shard(values) for name, values in state.items()})
    return state


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_fp8_a_layout_changes_only_rounding(runs, layout):
    for key in ("loss", "grad_norm", "validation_loss"):
        assert column(runs / f"none-{layout}", key) == pytest.approx(
            column(runs / "none-alone", key), rel=1e-4
        )
    expected = final_state(runs / "none-alone")
    torch.testing.assert_close(final_state(runs / f"none-{layout}"), expected, rtol=1e-2, atol=3e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_fp8_a_layout_stays_within_half_a_percent(runs, layout):
    for key in ("loss", "validation_loss"):
        expected = column(runs / "rowwise-alone", key)
        assert column(runs / f"rowwise-{layout}", key) == pytest.approx(expected, rel=5e-3)


def test_resuming_on_2_then_4_then_1_ranks(tmp_path):
    options = {"float8__recipe": "none"}
    train(tiny_config(tmp_path / "calm", **options))
    moved = tmp_path / "moved"
    run_on_ranks(2, train_until_signal, tiny_config(moved, **options), 1, signal.SIGUSR1, 1)
    assert len(losses(moved)) == 1
    run_on_ranks(4, train_until_signal, tiny_config(moved, **options, **TP), 3, signal.SIGTERM, 2)
    assert len(losses(moved)) == 3
    train(tiny_config(moved, **options))
    assert losses(moved) == pytest.approx(losses(tmp_path / "calm"), rel=1e-5)


def train_and_return_initial_shards(config):
    with open_run(config) as (trainer, _):
        shards = {name: local_shard(values) for name, values in trainer.model.named_parameters()}
        shards = {name: shard._replace(values=shard.values.clone()) for name, shard in shards.items()}
        trainer.train(0)
    return shards


@pytest.mark.slow
def test_a_vocabulary_that_splits_unevenly_twice(tmp_path):
    # 129 and 128 rows over four ranks each end in 30 and 32 rows, where DTensor would expect 31 and 31.
    options = {"float8__recipe": "none", "training__steps": 2}
    whole = train_and_return_initial_shards(tiny_config(tmp_path / "alone", **options))
    for shards in run_on_ranks(
        8, train_and_return_initial_shards, tiny_config(tmp_path / "split", **options, **TP)
    ):
        for name, shard in shards.items():
            assert torch.equal(shard.values, whole[name].values[shard.slices])
    torch.testing.assert_close(
        *(final_state(tmp_path / name) for name in ("split", "alone")), rtol=1e-2, atol=3e-4
    )


@pytest.mark.slow
def test_compiled_blocks(tmp_path):
    options = VARIANTS["rowwise"] | {"training__activation_checkpointing": "feed_forward"}
    train(tiny_config(tmp_path / "eager", **options))
    compiled = tiny_config(tmp_path / "compiled", training__compile=True, **options, **TP)
    run_on_ranks(4, train, compiled, timeout=500)
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "eager"), rel=5e-3)


def test_every_fp8_switch_at_once_stays_close(tmp_path):
    switches = {f"float8__{name}": True for name in ("head", "save_swiglu", "reduce_scatter")}
    train(tiny_config(tmp_path / "plain", float8__recipe="none"))
    run_on_ranks(4, train, tiny_config(tmp_path / "all", optimizer__name="adamw_bf16", **switches, **TP))
    assert losses(tmp_path / "all") == pytest.approx(losses(tmp_path / "plain"), rel=1e-2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_follows_the_cpu_and_resumes_bit_for_bit(compiled, tmp_path):
    gpu = {"training__device": "cuda", "training__compile": compiled, "training__deterministic": True}
    train(tiny_config(tmp_path / "cpu"))
    run_on_ranks(1, train, tiny_config(tmp_path / "calm", **gpu), backend="nccl")
    run_on_ranks(1, train_until_signal, tiny_config(tmp_path / "resumed", **gpu), 2, backend="nccl")
    run_on_ranks(1, train, tiny_config(tmp_path / "resumed", **gpu), backend="nccl")
    assert losses(tmp_path / "calm") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-2)
    assert losses(tmp_path / "resumed") == losses(tmp_path / "calm")


def compiled_follows_eager(folder):
    unconverted = {"float8__recipe": "none", "training__activation_checkpointing": "feed_forward"}
    partly = {"float8__skip": ["*.gate_up", "*.out"], "parallelism__sequence_parallel": False}
    for index, options in enumerate((unconverted, partly)):
        options |= TP | {"training__steps": 2, "model__n_layers": 1}
        train(tiny_config(folder / f"eager-{index}", **options))
        with torch.compiler.set_stance(force_backend="aot_eager"):
            train(tiny_config(folder / f"compiled-{index}", training__compile=True, **options))


@pytest.mark.slow
@pytest.mark.each_torch
def test_compiled_tensor_parallel_blocks_with_unconverted_layers(tmp_path):
    run_on_ranks(2, compiled_follows_eager, tmp_path)
    for index in (0, 1):
        expected = losses(tmp_path / f"eager-{index}")
        assert losses(tmp_path / f"compiled-{index}") == pytest.approx(expected, rel=1e-3)
