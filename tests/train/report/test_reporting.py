import gzip
import http.server
import json
import logging
import math
import os
import resource
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import matplotlib.image
import pytest
import torch

from fp8dist_train.cli import main
from fp8dist_train.config import load_config
from fp8dist_train.report import wandb_log
from fp8dist_train.report.comparison import read_runs
from fp8dist_train.report.json_lines import StepLog, read_rows
from fp8dist_train.report.plot import health_figure, loss_figure
from fp8dist_train.session import train
from tests.ranks import run_on_ranks

from ..runs import HELD_OUT, losses, rows, tiny_arguments, tiny_config, train_until_signal

LINEARS = ["attention.qkv", "attention.out", "feed_forward.gate_up", "feed_forward.down"]
LAYERS = [f"blocks.{block}.{linear}" for block in (0, 1) for linear in LINEARS]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("watched") / "_costs $5 or $\\x"
    options = {"metrics__health_interval": 2, "data__validation_path": HELD_OUT, "validation__interval": 4}
    options |= {"validation__batches": 2, "profile__trace_step": 2, "profile__memory_step": 3}
    train(tiny_config(run_dir, float8__recipe="delayed", **options))
    return run_dir


def test_metrics(watched):
    for row in rows(watched):
        assert row["tokens"] == row["step"] * 8 * 16
        assert min(row[key] for key in ("loss", "lr", "grad_norm", "tokens_per_second", "memory_gib")) > 0
        flops = 6 * (2 * 32 * (64 + 32 + 3 * 48) + 32 * 257) + 12 * 2 * 32 * 16
        assert row["mfu"] == pytest.approx(row["tokens_per_second"] * flops / 1e12)
    assert losses(watched)[0] == pytest.approx(math.log(257), rel=0.02)
    assert [row["step"] for row in rows(watched) if "validation_loss" in row] == [4, 6]


def test_the_record_names_the_software_and_the_hardware(watched):
    record = json.loads((watched / "run.json").read_text())
    declared = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]["version"]
    assert (record["versions"]["fp8dist"], record["versions"]["torch"]) == (declared, torch.__version__)
    assert record["versions"]["triton"] == pytest.importorskip("triton").__version__
    hardware = record["hardware"]
    assert (hardware["device"], hardware["ranks"], hardware["nodes"]) == ("cpu", 1, 1)
    assert hardware["name"]
    installed = pytest.importorskip("psutil").virtual_memory().total
    assert 0 < hardware["memory_gib"] <= round(installed / 2**30, 1)


def test_a_resume_under_another_torch_says_so(tmp_path):
    train(tiny_config(tmp_path / "run", training__steps=1))
    path = tmp_path / "run" / "run.json"
    path.write_text(path.read_text().replace(torch.__version__, "1.0"))
    train(tiny_config(tmp_path / "run", training__steps=2))
    assert "versions.torch was '1.0'" in (tmp_path / "run" / "train.log").read_text()


def test_watching_a_run_does_not_change_it(watched, tmp_path):
    train(tiny_config(tmp_path / "run", float8__recipe="delayed", metrics__interval=4))
    assert [(row["step"], row["loss"]) for row in rows(tmp_path / "run")] == [
        (step, losses(watched)[step - 1]) for step in (1, 4, 6)
    ]


def test_health_covers_every_fp8_layer_at_its_interval(watched):
    samples = read_rows(watched / "health.jsonl")
    assert [sample["step"] for sample in samples] == [1, 2, 4, 6]
    for sample in samples:
        assert list(sample["layers"]) == LAYERS
        for tensors in sample["layers"].values():
            assert all(tensors[name]["amax"] > 0 for name in ("input", "weight", "grad_output"))


def test_profiles(watched):
    def events(step):
        with gzip.open(watched / "profiles" / f"trace-step{step}-rank0.json.gz") as file:
            return {event.get("name") for event in json.load(file)["traceEvents"]}

    assert "aten::embedding" in events(2)
    assert "[memory]" in events(3) - events(2)


def test_plots(watched, tmp_path):
    assert main(["plot", str(watched), "--out", str(tmp_path)]) == 0
    for name in ("loss.png", "health.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0.05
    axes = loss_figure(read_runs([watched])).axes[0]
    assert list(axes.lines[0].get_ydata()) == losses(watched)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [watched.name]
    samples = read_rows(watched / "health.jsonl")
    weight_amax = health_figure("run", samples).axes[1].images[0].get_array()
    assert weight_amax[5, 2] == samples[2]["layers"][LAYERS[5]]["weight"]["amax"]
    assert main(["plot", str(tmp_path / "nothing")]) == 2


def test_a_minimal_config_trains_in_fp8_and_says_where(tmp_path):
    (tmp_path / "minimal.toml").write_text("[training]\nsteps = 1\n")
    places = {
        "run.dir": str(tmp_path / "run"),
        "data.standard_library": True,
        "data.cache_dir": str(tmp_path / "tokens"),
    }
    train(
        load_config(tmp_path / "minimal.toml", places | {"wandb.mode": "disabled", "training.device": "cpu"})
    )
    log = (tmp_path / "run" / "train.log").read_text()
    assert "FP8 is on" in log
    assert all(linear in log for linear in LINEARS)


def log_through_a_full_disk(path):
    logging.disable()
    log = StepLog(path, 0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, resource.RLIM_INFINITY))
    for step in (1, 2, 3):
        log.append({"step": step})
    assert len(read_rows(path)) == 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    log.append({"step": 4})


def test_rows_wait_out_a_full_disk_and_a_rewind_keeps_them_aside(tmp_path):
    run_on_ranks(1, log_through_a_full_disk, tmp_path / "log.jsonl")
    StepLog(tmp_path / "log.jsonl", 3).close()
    assert read_rows(tmp_path / "log.jsonl") == [{"step": 1}, {"step": 2}, {"step": 3}]
    assert read_rows(tmp_path / "log.superseded") == [{"step": 4}]


def wandb_records(path):
    """Reads wandb's log: a 7-byte header, then LevelDB's blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) and room < 7:
            at += room
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        message += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(message)
            message = b""


def wandb_losses(records):
    items = (item for record in records for item in record.history.item)
    return [json.loads(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)]


@pytest.fixture
def broken_server():
    """Stands in for wandb's server and for a proxy to the outside. It notes requests, and fails them."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(503)

        do_GET = do_CONNECT = do_POST

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], url)
        yield (
            proxies | {"NO_PROXY": "", "no_proxy": "", "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40},
            requests,
        )
        server.shutdown()


def test_wandb_stays_on_the_machine_and_continues_one_run(broken_server, tmp_path):
    environment, requests = broken_server
    environment |= {"WANDB_MODE": "online", "WANDB_ERROR_REPORTING": "true"}
    labels = {"wandb__group": "sweep", "wandb__tags": ["fp8", "a, b"]}
    config = tiny_config(tmp_path / "run", wandb__mode="offline", metrics__health_interval=2, **labels)
    run_on_ranks(1, train_until_signal, config, 2, environment=environment)
    run_on_ranks(1, train, config, environment=environment)

    records = [
        record
        for path in sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
        for record in wandb_records(path)
    ]
    first, second = (record.run for record in records if record.HasField("run"))
    assert first.run_id == second.run_id
    assert (second.run_group, list(second.tags)) == ("sweep", ["fp8", "a, b"])
    sent = {item.key: json.loads(item.value_json) for item in second.config.update}
    assert (sent["model"]["vocab_size"], sent["training"]["steps"]) == (257, 6)
    assert wandb_losses(records) == losses(tmp_path / "run")
    assert not requests


@pytest.mark.slow
def test_a_wandb_outage_falls_back_to_offline(broken_server, tmp_path):
    environment, requests = broken_server
    environment |= {"WANDB_ERROR_REPORTING": "false", "WANDB_INIT_TIMEOUT": "3"}
    command = [sys.executable, "-m", "fp8dist_train", *tiny_arguments(tmp_path / "run", wandb__mode="online")]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=240)
    assert requests
    (offline,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert wandb_losses(wandb_records(offline)) == losses(tmp_path / "run")


def test_a_wandb_that_hangs_does_not_hold_up_training(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(wandb_log.WandbLog, "_serve", lambda _: release.wait())
    monkeypatch.setattr(wandb_log, "_FINISH_SECONDS", 0.1)
    train(tiny_config(tmp_path / "run", wandb__mode="offline"))
    release.set()
    assert len(losses(tmp_path / "run")) == 6
