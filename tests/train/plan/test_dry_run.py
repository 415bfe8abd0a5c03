from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import fp8dist
from fp8dist.model.health import Health
from fp8dist_train.cli import main
from fp8dist_train.config import load_config
from fp8dist_train.hub.resolve import resolve
from fp8dist_train.plan import dry_run
from fp8dist_train.plan.meter import Meter
from fp8dist_train.run.layout import choose_layout
from fp8dist_train.session import open_run
from tests.ranks import run_on_ranks

from ..runs import tiny_config


def real_cost(config):
    dry_run._MICRO_BATCHES_RUN = 100
    layout = choose_layout(config, dist.get_world_size())
    return dry_run.measure_step(config, layout, layout.ranks, nullcontext())


@pytest.mark.parametrize(("ranks", "tp"), [(2, 1), pytest.param(4, 2, marks=pytest.mark.slow)])
def test_the_prediction_matches_a_real_step(ranks, tp, tmp_path):
    sizes = {"model__dim": 128, "model__ffn_dim": 256, "training__seq_len": 128, "training__global_batch": 10}
    config = resolve(tiny_config(tmp_path, parallelism__tp=tp, training__micro_batch=1, **sizes))
    predicted, real = dry_run.predict(config, ranks, ranks), run_on_ranks(ranks, real_cost, config)[0]
    # On real tensors the library hides its all-reduce of scales from dispatch modes, the meter included.
    assert predicted.bytes_sent.total() == pytest.approx(real.bytes_sent.total(), rel=0.005)
    for kind in ("all-gather", "reduce-scatter"):
        assert (predicted.calls[kind], predicted.bytes_sent[kind]) == (
            real.calls[kind],
            real.bytes_sent[kind],
        )
    assert (predicted.weight_bytes, predicted.optimizer_bytes) == (real.weight_bytes, real.optimizer_bytes)
    assert predicted.peak_bytes == pytest.approx(real.peak_bytes, rel=0.1)


def peak_of_a_run(config):
    with open_run(config) as (trainer, _), Meter() as meter:
        meter.track([list(trainer.model.parameters()), list(trainer.optimizer.state.values())])
        trainer.train(0)
    return meter.peak_bytes


def test_the_peak_is_that_of_the_worst_step_of_a_run(tmp_path, monkeypatch):
    # Whatever a sample costs at this size, it is made the largest thing in the step.
    def costly_record(*_):
        torch.empty(1 << 24, dtype=torch.uint8)

    monkeypatch.setattr(Health, "record", costly_record)
    options = {"training__steps": 2, "training__micro_batch": 4, "checkpoint__interval": 0}
    sampling, plain = (
        resolve(tiny_config(tmp_path / str(interval), metrics__health_interval=interval, **options))
        for interval in (100, 0)
    )
    predicted, unsampled = dry_run.predict(sampling, 1, 1), dry_run.predict(plain, 1, 1)
    assert predicted.peak_bytes == pytest.approx(peak_of_a_run(sampling), rel=0.01)
    assert predicted.ordinary_peak_bytes == unsampled.peak_bytes < 1 << 24


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_health_sample_adds_under_a_quarter_to_the_memory_of_one_block(recipe):
    one_block = {"model.n_layers": 1, "model.vocab_size": 256, "training.global_batch": 8}
    cost = dry_run.predict(load_config("llama-1b", one_block | {"float8.recipe": recipe}), 1, 1)
    assert cost.peak_bytes < 1.25 * cost.ordinary_peak_bytes


def test_traffic_is_what_the_arithmetic_says(tmp_path):
    config = resolve(tiny_config(tmp_path, float8__recipe="none", model__vocab_size=256))
    blocks = 2 * (32 * 64 + 32 * 32 + 3 * 32 * 48 + 2 * 32)
    embedding, head = 256 * 32, 256 * 32 + 32
    cost = dry_run.predict(config, 4, 4)
    assert cost.bytes_sent["reduce-scatter"] == 3 / 4 * 4 * (blocks + embedding + head)
    assert cost.bytes_sent["all-gather"] == 3 / 4 * 4 * (2 * blocks + 2 * embedding + head)
    assert cost.weight_bytes == blocks + embedding + head


def test_the_meter_follows_frees_views_and_resizes():
    with Meter() as meter:
        kept = torch.zeros(1000)
        view = kept[:10]
        torch.zeros(500)
        assert (meter.live_bytes, meter.peak_bytes) == (4000, 6000)
        view.untyped_storage().resize_(0)
        torch.zeros(1200)
    assert meter.peak_bytes == 6000


def test_the_command_compares_with_and_without_fp8(capsys):
    assert main(["plan", "debug", "--ranks", "16", "--parallelism.tp", "2"]) == 0
    output = capsys.readouterr().out
    assert "dp_shard 8 x tp 2" in output
    (gathered,) = (line.split()[2:] for line in output.splitlines() if line.startswith("all-gather: sent"))
    assert gathered[1] == gathered[3]
    assert float(gathered[2]) < 0.8 * float(gathered[0])


@pytest.mark.parametrize("recipe", fp8dist.RECIPES)
def test_no_step_reads_a_value_on_the_host(recipe, tmp_path):
    # A fake tensor raises when asked for its value.
    options = {"float8__head": True, "float8__reduce_scatter": True, "optimizer__name": "adamw_bf16"}
    options |= {"training__device": "cuda", "float8__save_swiglu": True}
    config = resolve(
        tiny_config(tmp_path, float8__recipe=recipe, parallelism__tp=2, model__n_layers=1, **options)
    )
    assert dry_run.predict(config, 8, 4).calls["all-to-all"]


def test_replicas_are_summed_once_however_many_micro_batches(tmp_path):
    options = {"float8__recipe": "none", "parallelism__dp_replicate": 2, "training__global_batch": 32}
    configs = (resolve(tiny_config(tmp_path, training__micro_batch=size, **options)) for size in (8, 1))
    one, eight = (dry_run.predict(config, 4, 4).bytes_sent for config in configs)
    assert (eight["all-reduce"], eight["reduce-scatter"]) == (one["all-reduce"], 8 * one["reduce-scatter"])
