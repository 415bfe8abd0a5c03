import re
import resource
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8dist_train.architecture import Architecture
from fp8dist_train.cli import main
from fp8dist_train.config import load_config
from fp8dist_train.errors import UserError
from fp8dist_train.hub.resolve import resolve
from fp8dist_train.model import Llama
from fp8dist_train.plan.dry_run import predict
from fp8dist_train.run import capacity, environment
from fp8dist_train.run.layout import choose_layout

from ..runs import tiny_config

CPU, GPU, GIB = torch.device("cpu"), torch.device("cuda"), 2**30


def check(monkeypatch, config, ranks, gpu_bytes, host_bytes=2**60, device=GPU):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(min(ranks, 8)))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gpu_bytes)
    )
    monkeypatch.setattr(environment, "cgroup_limits", list)
    monkeypatch.setattr(environment.os, "sysconf", {"SC_PHYS_PAGES": host_bytes, "SC_PAGE_SIZE": 1}.get)
    capacity.check_fits(config, choose_layout(config, ranks), device)


@settings(max_examples=20)
@given(*[st.integers(1, 5)] * 6, st.booleans(), st.booleans())
def test_the_count_of_parameters_is_that_of_the_model(dim, layers, group, head, ffn, vocabulary, tied, bias):
    shape = Architecture(dim, layers, 2 * group, 2, 2 * head, ffn, vocabulary, tied, bias)
    assert shape.parameter_count == sum(parameter.numel() for parameter in Llama(shape).parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train debug --model.n_layers 1000000", r"147,712,\d+,\d+ parameters.*at least .* TiB.*limit is"),
        ("train debug --model.dim 655360", r"at least .* TiB.*limit is"),
        ("train debug --training.seq_len 10000000000", r"at least .* TiB.*limit is"),
        ("train debug --training.global_batch 100000000000", r"at least .* TiB.*limit is"),
        ("train debug --model.n_layers 2000 --model.dim 8", "2,000 layers, and the limit is 1,024"),
        ("plan debug --ranks 1 --model.n_layers 1000000", "1,000,000 layers, and the limit is 1,024"),
        ("plan debug --ranks 1 --model.dim 1000000000000", "parameters, and the limit is"),
    ],
)
def test_an_oversized_job_is_refused_before_any_work(arguments, message, tmp_path, capsys):
    assert main([*arguments.split(), "--run.dir", str(tmp_path / "run")]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("llama-1b", 1), ("llama-3b", 1), ("qwen2.5-1.5b", 1), ("llama-8b", 8), ("llama-70b", 512)],
)
def test_shipped_configs_fit_their_hardware(name, ranks, monkeypatch):
    check(monkeypatch, resolve(load_config(name)), ranks, gpu_bytes=79 * GIB, host_bytes=128 * GIB)


def test_the_refusal_names_the_memory_that_is_short(monkeypatch):
    config = resolve(load_config("llama-8b"))  # 8.03e9 parameters are 14.96 GiB in bf16.
    with pytest.raises(UserError, match=r"59\.83 GiB of memory on each GPU, and the limit is 8\.00 GiB"):
        check(monkeypatch, config, 1, gpu_bytes=8 * GIB)
    with pytest.raises(UserError, match=r"44\.88 GiB .* checkpoint's copy, and the limit is 8\.00 GiB"):
        check(monkeypatch, config, 8, gpu_bytes=79 * GIB, host_bytes=8 * GIB)
    with pytest.raises(UserError, match=r"89\.75 GiB of memory on this host, and the limit is 8\.00 GiB"):
        check(monkeypatch, config, 1, gpu_bytes=0, host_bytes=8 * GIB, device=CPU)


@pytest.mark.parametrize(("ranks", "tp", "seq_len"), [(1, 1, 2), (4, 2, 512)])
def test_a_job_that_just_fits_is_not_refused(ranks, tp, seq_len, tmp_path, monkeypatch):
    options = {"parallelism__tp": tp, "training__seq_len": seq_len, "training__device": "auto"}
    options |= {"training__activation_checkpointing": "full", "float8__recipe": "none"}
    config = resolve(tiny_config(tmp_path, **options))
    check(monkeypatch, config, ranks, gpu_bytes=predict(config, ranks, ranks).peak_bytes)


@pytest.mark.parametrize(
    ("entry", "folder", "file", "unlimited"),
    [("0::", "", "memory.max", "max"), ("4:memory:", "memory", "memory.limit_in_bytes", 2**63 - 4096)],
)
def test_the_limit_of_an_enclosing_cgroup_counts(entry, folder, file, unlimited, tmp_path):
    job = tmp_path / "sys/fs/cgroup" / folder / "job"
    for path in (job / "task", tmp_path / "proc/self"):
        path.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"2:cpu:/other\n{entry}/job/task\n")
    (job / file).write_text("8000\n")
    (job / "task" / file).write_text(f"{unlimited}\n")
    assert min(environment.cgroup_limits(tmp_path)) == 8000


def test_a_limit_on_the_address_space_counts(monkeypatch):
    limits = {resource.RLIMIT_AS: (8000, 8000), resource.RLIMIT_DATA: (resource.RLIM_INFINITY,) * 2}
    monkeypatch.setattr(resource, "getrlimit", limits.get)
    assert environment.memory_bytes(CPU) == 8000
