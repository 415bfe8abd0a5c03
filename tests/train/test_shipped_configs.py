"""Each shipped config's own switches train, at a tiny size."""

import pytest
from torch._dynamo.utils import counters

from fp8dist_train.config import flatten, load_config
from fp8dist_train.config_files import shipped_configs
from fp8dist_train.session import train
from tests.ranks import run_on_ranks

from .runs import TINY, losses, tiny_config

pytestmark = [pytest.mark.slow, pytest.mark.each_torch]

# Whatever is not listed here is a switch, so a setting that a config gains later is tested too.
SIZES_AND_PLACES = (
    *(f"model.{name}" for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim")),
    *("model.vocab_size", "model.norm_eps", "model.rope_theta", "training.micro_batch", "run.", "data."),
    *(key for key in TINY if key not in ("optimizer.name", "metrics.health_interval")),
    *("metrics.interval", "model.init_from"),
)


def switches_of(name):
    settings = flatten(load_config(name).model_dump())
    return {key: value for key, value in settings.items() if not key.startswith(SIZES_AND_PLACES)}


def configs_with_distinct_switches():
    names = {repr(switches_of(name)): name for name in shipped_configs()}
    assert names
    return list(names.values())


def train_and_count_graphs(config):
    train(config)
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("name", configs_with_distinct_switches())
def test_the_switches_of_a_shipped_config_train(name, tmp_path):
    # As on a GPU, in bf16 and with accumulation. The first step samples health, and so runs uncompiled.
    options = switches_of(name) | {"training.compute_dtype": "bfloat16"}
    options |= {"training.steps": 4, "training.micro_batch": 2}
    tp, dp = min(options["parallelism.tp"], 2), 2 if options["float8.reduce_scatter"] else 1
    config = tiny_config(tmp_path / "run", **options | {"parallelism.tp": tp})
    graphs = run_on_ranks(tp * dp, train_and_count_graphs, config, timeout=500)
    assert set(graphs) == {int(config.training.compile)}

    plain = {"parallelism.tp": 1, "training.compile": False, "training.activation_checkpointing": "none"}
    train(tiny_config(tmp_path / "plain", **options | plain | {"float8.recipe": "none"}))
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "plain"), rel=5e-3)
