"""Models from transformers and peft, converted as a user would."""

import copy
import inspect
import math
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import fp8dist

from ...ranks import run_on_ranks
from ..helpers import converted, each_recipe, error

transformers = pytest.importorskip("transformers")

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=97, tie_word_embeddings=True, **sizes)
    )


def load(name):
    if name == "tiny":
        return tiny_llama(), torch.randint(97, (2, 24))
    text = inspect.getdoc(textwrap.TextWrapper)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokens[:, :64].view(
        2, 32
    )


@pytest.mark.hub
@pytest.mark.slow
@each_recipe
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_minilm_converted_on_the_cpu_and_then_moved(recipe, device):
    sentences = ["The cat sat on the mat.", "Gradients travel in eight bits.", "It rained all of Tuesday"]
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(sentences, padding=True, return_tensors="pt")
    original = transformers.AutoModel.from_pretrained(MINILM)
    model = converted(original, recipe).to(device, torch.bfloat16)

    def embed(model, batch):
        return (model(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]).sum(1).cpu()

    with torch.no_grad():
        expected, embeddings = embed(original, batch), embed(model, batch.to(device))
    with torch.inference_mode():
        assert torch.equal(embed(model, batch), embeddings)
    assert torch.cosine_similarity(embeddings, expected).min() > 0.99


def fine_tune(name, folder):
    model, tokens = load(name)
    with torch.no_grad():
        unconverted_loss = model(tokens, labels=tokens).loss.item()
    fp8dist.convert(model.train(), skip=["lm_head"] if name == SMOLLM else [])
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-4 if name == SMOLLM else 1e-2), []
    for _ in range(3):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(unconverted_loss, rel=0.05)
    assert losses[-1] < 0.9 * losses[0]

    generated = model.eval().generate(tokens[:1, :8], max_new_tokens=4, min_new_tokens=4, do_sample=False)
    with torch.no_grad():
        logits = model(generated).logits
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=state)
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        fp8dist.convert(reloaded, skip=["lm_head"] if name == SMOLLM else [])
        assert error(reloaded(generated).logits, logits) < 1e-4
        assert torch.equal(
            reloaded.generate(tokens[:1, :8], max_new_tokens=4, min_new_tokens=4, do_sample=False), generated
        )


@pytest.mark.parametrize("name", ["tiny", pytest.param(SMOLLM, marks=[pytest.mark.hub, pytest.mark.slow])])
def test_a_llama_fine_tunes_under_fsdp_generates_and_saves(name, tmp_path):
    run_on_ranks(2, fine_tune, name, tmp_path, timeout=550)


@each_recipe
@pytest.mark.parametrize("frozen_to_one_byte", [False, True])
def test_lora_trains_over_a_frozen_fp8_base(recipe, frozen_to_one_byte):
    peft = pytest.importorskip("peft")
    original, tokens = load("tiny")
    base = converted(original, recipe, skip=["lm_head"])
    base = fp8dist.freeze(base) if frozen_to_one_byte else base
    before, curves = copy.deepcopy(base.model.layers[0].mlp.up_proj.state_dict()), []
    for each in (base, original):
        torch.manual_seed(1)
        model = peft.get_peft_model(
            each, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "up_proj"])
        )
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
        curves.append([])
        for _ in range(8):
            loss = model.train()(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    layer = base.model.layers[0].mlp.up_proj.base_layer
    assert isinstance(layer, fp8dist.Float8Linear)
    assert all(torch.equal(value.float(), before[name].float()) for name, value in layer.state_dict().items())
    assert curves[0][-1] < curves[0][0] - 0.1
    assert math.isclose(curves[0][-1], curves[1][-1], rel_tol=0.01)
