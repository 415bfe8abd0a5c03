"""Whole fine-tuning runs, against transformers and across layouts."""

import textwrap
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import fine_tuning
from fp8dist_train.hub.export import export
from fp8dist_train.hub.resolve import resolve
from fp8dist_train.run.feed import open_feed
from fp8dist_train.session import train
from tests.ranks import run_on_ranks

from .data.chats import TEMPLATES, as_transformers_labels, make_tokenizer, some_chats, write_rows
from .runs import losses, rows, tiny_config, train_all, train_until_signal

TRAINING, HELD_OUT = some_chats(14), some_chats(5, seed=1)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fine-tuning")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=320, num_hidden_layers=2, initializer_range=0.2, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    make_tokenizer().save_pretrained(folder / "base")
    return {
        "model__init_from": str(folder / "base"),
        "data__path": write_rows(folder / "a.jsonl", [{"messages": each} for each in TRAINING]),
        "data__validation_path": write_rows(folder / "b.jsonl", [{"messages": each} for each in HELD_OUT]),
        "float8__recipe": "none",
        "training__seq_len": 160,
        "training__steps": 3,
    }


def loss_by_transformers(folder, conversations):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), make_tokenizer()
    examples = [torch.tensor(as_transformers_labels(tokenizer, each))[:, None] for each in conversations]
    counted = sum((labels != -100).sum() for _, labels in examples)
    return sum(model(ids, labels=labels, num_items_in_batch=counted).loss.item() for ids, labels in examples)


def test_a_run_has_the_losses_of_transformers_and_exports_its_template(tmp_path, settings):
    epoch = open_feed(resolve(tiny_config(tmp_path / "run", **settings))).training.samples
    assert epoch < len(TRAINING)
    train(tiny_config(tmp_path / "run", **settings, training__global_batch=epoch, training__micro_batch=1))
    export(tmp_path / "run", tmp_path / "tuned")

    first, *_, last = rows(tmp_path / "run")
    assert first["loss"] == pytest.approx(
        loss_by_transformers(settings["model__init_from"], TRAINING), rel=1e-5
    )
    assert last["loss"] < 0.95 * first["loss"]
    assert last["validation_loss"] == pytest.approx(
        loss_by_transformers(tmp_path / "tuned", HELD_OUT), rel=1e-5
    )
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").chat_template == TEMPLATES["headers"]
    )
    assert "14 examples" in (tmp_path / "run" / "train.log").read_text()


@pytest.mark.slow
def test_layouts_and_a_resume_change_only_rounding(tmp_path, settings):
    layouts = {
        "hsdp": {"parallelism__dp_replicate": 2, "training__micro_batch": 1},
        "fsdp-tp": {"parallelism__tp": 2, "training__micro_batch": 2},
    }
    train(tiny_config(tmp_path / "alone", **settings))
    train_until_signal(tiny_config(tmp_path / "hsdp", **settings), 1)
    configs = [tiny_config(tmp_path / name, **settings, **layout) for name, layout in layouts.items()]
    run_on_ranks(4, train_all, configs)
    expected = rows(tmp_path / "alone")[-1]
    for name in layouts:
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)
        for key in ("grad_norm", "validation_loss"):
            assert rows(tmp_path / name)[-1][key] == pytest.approx(expected[key], rel=1e-4)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_instruct_has_the_loss_and_gradient_of_transformers():
    conversations = fine_tuning.conversations_from(Path(textwrap.__file__).read_text(), 3)
    ours = fine_tuning.by_the_trainer(conversations, fine_tuning.VARIANTS["packed, micro-batches of 1"])
    assert list(ours) == pytest.approx(list(fine_tuning.by_transformers(conversations)), rel=2e-5)
