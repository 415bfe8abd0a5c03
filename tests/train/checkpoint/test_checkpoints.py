import errno
import json
import os
import pickle
import resource
import shutil
import signal
import threading
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.multiprocessing import ProcessExitedException

import fp8dist
from fp8dist_train.checkpoint import manager, storage
from fp8dist_train.errors import RunFailed, UserError
from fp8dist_train.hub.export import export
from fp8dist_train.session import open_run, train
from tests.ranks import run_on_ranks

from ..runs import before_step, losses, saved_steps, tiny_config, train_until_signal

RESUMED = [{"float8__recipe": recipe} for recipe in [*fp8dist.RECIPES, "none"]]
RESUMED.append({"optimizer__name": "adamw_bf16"})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished") / "run"
    train(tiny_config(run_dir))
    return run_dir


@pytest.fixture
def run_dir(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


def contents(folder):
    files = (
        path
        for path in folder.rglob("*")
        if path.is_file() and path.name not in (".lock", ".job", "train.log")
    )
    return {path: path.read_bytes() for path in files}


def resume_twice(folder, options):
    train(tiny_config(folder / "calm", **options))
    config = tiny_config(folder / "resumed", **options)
    train_until_signal(config, 1, signal.SIGTERM)
    train_until_signal(config, 3, signal.SIGINT)
    train(config)
    assert (folder / "resumed" / "train.log").read_text().count("Resumed from") == 2
    assert losses(folder / "resumed") == losses(folder / "calm")


def resume_each_twice(folder, layout):
    for number, options in enumerate(RESUMED):
        resume_twice(folder / str(number), options | layout)


@pytest.mark.parametrize("options", RESUMED, ids=lambda options: next(iter(options.values())))
def test_resuming_twice_is_exact(options, tmp_path):
    resume_twice(tmp_path, options)


@pytest.mark.slow
def test_resuming_twice_is_exact_under_fsdp_and_tp(tmp_path):
    layout = {"parallelism__tp": 2, "float8__reduce_scatter": True, "training__micro_batch": 2}
    run_on_ranks(4, resume_each_twice, tmp_path, layout, timeout=500)


@pytest.mark.parametrize(("inherited", "saved"), [(signal.SIG_DFL, "3"), (signal.SIG_IGN, "6")])
def test_a_hangup_saves_and_stops_unless_under_nohup(inherited, saved, tmp_path):
    earlier = signal.signal(signal.SIGHUP, inherited)
    try:
        train_until_signal(tiny_config(tmp_path / "run", checkpoint__interval=0), 3, signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert saved_steps(tmp_path / "run") == [saved]


def test_the_delayed_recipe_resumes_on_another_layout(tmp_path):
    train(tiny_config(tmp_path / "calm", float8__recipe="delayed"))
    run_on_ranks(
        2, train_until_signal, tiny_config(tmp_path / "run", float8__recipe="delayed", parallelism__tp=2), 3
    )
    train(tiny_config(tmp_path / "run", float8__recipe="delayed"))
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "calm"), rel=5e-3)


def test_the_recipe_can_change_at_a_resume(run_dir):
    train(tiny_config(run_dir, training__steps=7, float8__recipe="delayed"))
    train(tiny_config(run_dir, training__steps=8, float8__recipe="none"))
    assert max(losses(run_dir)[6:]) < losses(run_dir)[2]


def train_and_die_in_second_call(config, module, function):
    owner = {"manager": manager, "storage": storage}[module]
    original, calls = getattr(owner, function), []

    def die_or_call(*args):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    setattr(owner, function, die_or_call)
    train(config)


@pytest.mark.parametrize("moment", [("storage", "write_atomically"), ("manager", "rename_durably")])
def test_a_kill_during_a_save_loses_nothing(moment, finished, tmp_path):
    config = tiny_config(tmp_path / "run", checkpoint__keep=1)
    with pytest.raises(ProcessExitedException, match="SIGKILL"):
        run_on_ranks(1, train_and_die_in_second_call, config, *moment)
    assert len(losses(tmp_path / "run")) >= 4
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    wandb_id = json.loads((tmp_path / "run" / "run.json").read_text())["id"]
    run_on_ranks(1, train, config)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["id"] == wandb_id
    assert "Resumed from step 2" in (tmp_path / "run" / "train.log").read_text()
    assert losses(tmp_path / "run") == pytest.approx(losses(finished), rel=1e-4)
    assert saved_steps(tmp_path / "run") == ["6"]


def test_the_last_few_are_kept_and_the_last_step_is_always_saved(run_dir):
    train(tiny_config(run_dir, training__steps=9, checkpoint__keep=2))
    assert saved_steps(run_dir) == ["8", "9"]


def flip_weights(folder):
    chunk = storage.Checkpoint(folder).tensors["model.head.weight"].chunks[0]
    data = bytearray((folder / chunk.file).read_bytes())
    data[chunk.start + chunk.length // 2] ^= 1
    (folder / chunk.file).write_bytes(data)


def edit_manifest(folder, edit, resealed=False):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    if resealed:
        manifest["crc32"] = zlib.crc32(json.dumps(manifest["contents"], sort_keys=True).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))


DAMAGE = {
    "one bit": flip_weights,
    "cut short": lambda folder: os.truncate(folder / "__0_0.distcp", 5000),
    "file gone": lambda folder: (folder / "__0_0.distcp").unlink(),
    "manifest empty": lambda folder: (folder / "manifest.json").write_text(""),
    "manifest changed": lambda folder: edit_manifest(folder, lambda it: it["contents"].update(step=7)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(damage, run_dir, finished):
    DAMAGE[damage](run_dir / "checkpoints" / "step-00000006")
    train(tiny_config(run_dir))
    assert "Resumed from step 4" in (run_dir / "train.log").read_text()
    assert losses(run_dir) == losses(finished)
    assert [name.partition("-")[0] for name in saved_steps(run_dir)] == ["2", "4", "6", "6.damaged"]


def test_with_no_intact_checkpoint_the_run_does_not_start_over(run_dir):
    for folder in (run_dir / "checkpoints").iterdir():
        flip_weights(folder)
    before = contents(run_dir)
    with pytest.raises(UserError, match="No checkpoint is intact"):
        train(tiny_config(run_dir, training__steps=8))
    assert contents(run_dir) == before


def test_a_checkpoint_from_a_later_release_is_refused_and_left_alone(run_dir):
    edit_manifest(run_dir / "checkpoints" / "step-00000006", lambda it: it.update(format_version=99))
    with pytest.raises(UserError, match="Upgrade fp8dist"):
        train(tiny_config(run_dir))
    assert saved_steps(run_dir) == ["2", "4", "6"]


def train_with_rank_1_unable_to_write(config):
    with open_run(config) as (trainer, resumed):
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        with pytest.raises(
            RunFailed, match=r"(?s)Step 10 could not be saved.*File too large.*resumes from step 6"
        ):
            trainer.train(resumed)


def test_a_full_disk_never_costs_the_last_good_checkpoint(run_dir):
    before = contents(run_dir / "checkpoints")
    run_on_ranks(
        2, train_with_rank_1_unable_to_write, tiny_config(run_dir, training__steps=10, checkpoint__keep=1)
    )
    assert contents(run_dir / "checkpoints") == before
    assert len(losses(run_dir)) == 10


def test_training_goes_on_and_saves_again_once_there_is_room(tmp_path, monkeypatch):
    def no_room_for_step_2(path, content):
        if "step-00000002" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(content)

    monkeypatch.setattr(storage, "write_atomically", no_room_for_step_2)
    train(tiny_config(tmp_path / "run"))
    assert saved_steps(tmp_path / "run") == ["4", "6"]
    assert "NOT saved" in (tmp_path / "run" / "train.log").read_text()


def test_a_save_runs_in_the_background_on_a_copy_of_its_own_step(finished, tmp_path, monkeypatch):
    later_steps_done = threading.Event()

    def held_back(*args):
        assert later_steps_done.wait(60)
        storage.write_checkpoint(*args)

    monkeypatch.setattr(manager, "write_checkpoint", held_back)
    with open_run(tiny_config(tmp_path / "run", checkpoint__interval=4)) as (trainer, _):
        before_step(trainer, 6, later_steps_done.set)
        trainer.train(0)
    ours, theirs = (run / "checkpoints" / "step-00000004" for run in (tmp_path / "run", finished))
    assert storage.Checkpoint(ours).tensors == storage.Checkpoint(theirs).tensors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model__n_layers": 3}, "model.n_layers was 2, and is now 3"),
        ({"model__rope_theta": 1e4}, "To resume, pass --model.rope_theta 500000.0"),
        ({"training__global_batch": 4}, "repeated or missed"),
        ({"training__seed": 1}, "repeated or missed"),
        ({"data__path": __file__}, "data fingerprint"),
    ],
)
def test_a_different_run_is_refused_and_nothing_is_overwritten(change, message, run_dir):
    before = contents(run_dir)
    with pytest.raises(UserError, match=message):
        train(tiny_config(run_dir, training__steps=8, **change))
    assert contents(run_dir) == before


def test_new_data_is_allowed_when_asked_for(run_dir):
    train(tiny_config(run_dir, training__steps=7, data__path=__file__, run__allow_data_change=True))
    train(tiny_config(run_dir, training__steps=8, data__path=__file__))
    assert len(losses(run_dir)) == 8


def test_a_folder_with_metrics_and_no_checkpoint_says_so(run_dir, finished):
    shutil.rmtree(run_dir / "checkpoints")
    train(tiny_config(run_dir))
    assert "has metrics up to step 6, but no checkpoint" in (run_dir / "train.log").read_text()
    assert losses(run_dir) == losses(finished)
    assert len((run_dir / "metrics.superseded").read_text().splitlines()) == 6


def test_another_programs_folder_is_refused(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").write_text("theirs")
    with pytest.raises(UserError, match="not from an fp8dist run"):
        train(tiny_config(tmp_path / "run"))
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == "theirs"


def refusal(config):
    with pytest.raises(UserError) as caught:
        train(config)
    return str(caught.value)


def test_a_second_job_is_refused_on_every_rank(run_dir):
    config = tiny_config(run_dir, training__steps=8)
    with open_run(config):
        before = contents(run_dir)
        assert all("Another job is running" in message for message in run_on_ranks(2, refusal, config))
        assert contents(run_dir) == before


def refusal_with_a_folder_each(folder):
    return refusal(tiny_config(folder / f"node{dist.get_rank()}", run__timeout_seconds=10))


@pytest.mark.slow
def test_a_folder_that_is_not_shared_is_refused(tmp_path):
    assert all(
        "shared file system" in message for message in run_on_ranks(2, refusal_with_a_folder_each, tmp_path)
    )


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(run_dir, tmp_path):
    payload = MakesAFolder(tmp_path / "ran")
    for folder in (run_dir / "checkpoints").iterdir():
        (folder / ".metadata").write_bytes(pickle.dumps(payload))
    latest = run_dir / "checkpoints" / "step-00000006"
    torch.save(payload, latest / "payload.distcp")
    place = {"file": "payload.distcp", "start": 0, "length": (latest / "payload.distcp").stat().st_size}
    edit_manifest(
        latest, lambda it: it["contents"]["tensors"]["model.norm.weight"]["chunks"][0].update(place), True
    )
    with open_run(tiny_config(run_dir)) as (_, step):
        assert step == 4
    assert not (tmp_path / "ran").exists()


def test_pytorchs_own_tools_open_a_checkpoint(run_dir, tmp_path):
    dcp_to_torch_save(run_dir / "checkpoints" / "step-00000006", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    with open_run(tiny_config(run_dir)) as (trainer, _):
        for name, values in trainer.model.state_dict().items():
            assert torch.equal(whole[f"model.{name}"], values)


def test_a_checkpoint_of_format_1_still_opens(tmp_path):
    """Two ranks wrote the fixture under release 0.1. Leave it as it is, and add one for a new format."""
    run_dir = Path(shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path / "run"))
    expected = json.loads((run_dir / "expected.json").read_text())
    options = {key.replace(".", "__"): value for key, value in expected["settings"].items()}
    config = tiny_config(run_dir, run__allow_data_change=True, **options)
    with open_run(config) as (trainer, step):
        assert step == 2
        sums = {
            name: values.double().abs().sum().item()
            for name, values in trainer.checkpoints.state.tensors().items()
        }
        assert {name: sums[name] for name in expected["sums"]} == pytest.approx(expected["sums"], rel=1e-9)
        trainer.train(step)
    export(run_dir, tmp_path / "out", step=2)
    import transformers  # Not at the top, where every rank of the other tests would pay for it.

    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(
        torch.tensor([[1, 2, 3]])
    ).logits
    assert logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)
