"""transformers is the reference for the model, and the judge of an export."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fp8dist_train.cli import main
from fp8dist_train.data import load_tokenizer
from fp8dist_train.errors import UserError
from fp8dist_train.hub.export import export
from fp8dist_train.hub.pretrained import load_pretrained, read_architecture
from fp8dist_train.model import Llama
from fp8dist_train.session import open_run, train
from tests.ranks import run_on_ranks

from ..runs import tiny_config

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "plain": {"model_type": "llama", "head_dim": 16},
    "linear": {"model_type": "llama", "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3": {"model_type": "llama", "rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
}
TOKENS = torch.randint(257, (2, 41), generator=torch.Generator().manual_seed(0))


def save_reference(folder, family):
    config = transformers.AutoConfig.for_model(
        **FAMILIES[family],
        hidden_size=48,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=257,
        rope_theta=300.0,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder, max_shard_size="60KB" if family == "llama3" else "1GB")
    load_tokenizer("bytes").save(folder)
    return model


def load_ours(folder):
    model = Llama(read_architecture(str(folder)))
    load_pretrained(model, str(folder))
    return model


def open_export(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients_are_those_of_transformers(family, tmp_path):
    reference = save_reference(tmp_path, family)
    model = load_ours(tmp_path)
    expected = reference(TOKENS, labels=TOKENS)
    torch.testing.assert_close(model(TOKENS), expected.logits, rtol=1e-4, atol=1e-4)
    loss = model(TOKENS[:, :-1], TOKENS[:, 1:])
    torch.testing.assert_close(loss, expected.loss)
    (loss + expected.loss).backward()
    torch.testing.assert_close(model.embedding.weight.grad, reference.model.embed_tokens.weight.grad)


@pytest.mark.parametrize(("family", "ranks"), [("llama3", 4), ("qwen2", 1), ("linear", 1)])
def test_a_step_at_a_learning_rate_of_0_returns_the_same_model(family, ranks, tmp_path):
    reference = save_reference(tmp_path / "base", family)
    options = {"model__init_from": str(tmp_path / "base"), "data__tokenizer": "bytes", "optimizer__lr": 0}
    config = tiny_config(tmp_path / "run", training__steps=1, parallelism__tp=min(ranks, 2), **options)
    run_on_ranks(ranks, train, config) if ranks > 1 else train(config)
    export(tmp_path / "run", tmp_path / "out", file_bytes=60_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert torch.equal(open_export(tmp_path / "out")(TOKENS).logits, reference(TOKENS).logits)


def test_a_model_trained_from_scratch_exports_with_its_tokenizer(tmp_path, capsys):
    with open_run(tiny_config(tmp_path / "run", float8__recipe="none")) as (trainer, _):
        trainer.train(0)
        expected = trainer.model(TOKENS)
    command = ["export", str(tmp_path / "run"), str(tmp_path / "out")]
    assert main(command) == 0
    exported = open_export(tmp_path / "out")
    torch.testing.assert_close(exported(TOKENS).logits, expected)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("né") == list("né".encode())
    assert exported.config.eos_token_id == tokenizer.eos_token_id == 256

    assert main(command) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert main([*command[:2], str(tmp_path / "other"), "--step", "5"]) == 2
    assert "It has steps [2, 4, 6]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"intermediate_size": 44}, "gate_proj.weight of shape"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"num_hidden_layers": 3}, "no such tensor"),
    ],
)
def test_what_would_compute_something_else_is_refused(change, message, tmp_path):
    save_reference(tmp_path, "plain")
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | change)
    )
    with pytest.raises(UserError, match=message):
        load_ours(tmp_path)


def test_a_tied_model_whose_head_differs_is_refused(tmp_path):
    save_reference(tmp_path, "qwen2")
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()},
        tmp_path / "model.safetensors",
    )
    load_ours(tmp_path)
    save_file(weights | {"lm_head.weight": torch.zeros(257, 48)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lm_head\.weight"):
        load_ours(tmp_path)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_comes_back_with_the_same_logits(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    options = {
        "model__init_from": name,
        "optimizer__lr": 0,
        "training__steps": 1,
        "training__global_batch": 2,
    }
    run_on_ranks(2, train, tiny_config(tmp_path / "run", **options), timeout=500)
    export(tmp_path / "run", tmp_path / "out")
    text = "The capital of France is Paris, and"
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text, return_tensors="pt")
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    expected = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits
    assert torch.equal(open_export(tmp_path / "out")(tokens).logits, expected)
    torch.testing.assert_close(load_ours(name)(tokens), expected, rtol=1e-3, atol=1e-3)
