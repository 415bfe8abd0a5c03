"""Reading a Hugging Face Llama or Qwen2, and the correspondence between its weights and ours."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..architecture import Architecture, RopeScaling
from ..errors import UserError
from ..model import Llama
from ..shards import LocalShard, local_shard

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_CONFIG_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_DEFAULTS: dict[str, Any] = {
    "num_key_value_heads": 0,
    "head_dim": 0,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
}
_LLAMA3_KEYS = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_seq_len": "original_max_position_embeddings",
}
_SUPPORTED = {
    "model_type": ("llama", "qwen2"),
    "hidden_act": (None, "silu"),
    "attention_bias": (None, False),
    "mlp_bias": (None, False),
    "use_sliding_window": (None, False),
    "quantization_config": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_type": ("default", "linear", "llama3"),
}
_RENAMED = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention.norm": "input_layernorm",
    "attention.out": "self_attn.o_proj",
    "feed_forward.norm": "post_attention_layernorm",
    "feed_forward.down": "mlp.down_proj",
}


def _folder(source: str, *files: str) -> Path:
    if (local := Path(source).expanduser()).is_dir():
        return local
    try:
        return Path(snapshot_download(source, allow_patterns=list(files)))
    except Exception as error:  # The hub's client raises many kinds, from several HTTP libraries.
        raise UserError(
            f"model.init_from: {source} is not a folder, and the Hugging Face hub did not give it: {error}"
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"model.init_from: cannot read {path}: {error}") from None


def read_config(source: str) -> dict[str, Any]:
    return _read_json(_folder(source, "config.json") / "config.json")


def read_architecture(source: str) -> Architecture:
    config = _DEFAULTS | {key: value for key, value in read_config(source).items() if value is not None}
    # transformers 4 writes rope_theta and rope_scaling; version 5 joins them in rope_parameters.
    config |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = config.setdefault("rope_type", config.get("type", "default"))
    for key, allowed in _SUPPORTED.items():
        if config.get(key) not in allowed:
            choices = ", ".join(repr(value) for value in allowed if value is not None) or "leaving it out"
            raise UserError(
                f"model.init_from: {source} has {key} = {config.get(key)!r}. Supported: {choices}."
            )
    try:
        extra = {ours: config[theirs] for ours, theirs in _LLAMA3_KEYS.items()} if kind == "llama3" else {}
        return Architecture(
            **{ours: config[theirs] for ours, theirs in _CONFIG_KEYS.items()},
            qkv_bias=config["model_type"] == "qwen2",
            rope_theta=config.get("rope_theta", 10_000.0),
            rope_scaling=RopeScaling() if kind == "default" else RopeScaling(kind, config["factor"], **extra),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"model.init_from: the config.json of {source} cannot be used: {error!r}") from None


def describe_architecture(shape: Architecture) -> dict[str, Any]:
    """The keys of a config.json, in the spelling that transformers 4 and 5 both read."""
    scaling = shape.rope_scaling
    rope: dict[str, Any] = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "llama3":
        rope |= {theirs: getattr(scaling, ours) for ours, theirs in _LLAMA3_KEYS.items()}
    family = "Qwen2" if shape.qkv_bias else "Llama"
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_act": "silu",
        **{theirs: getattr(shape, ours) for ours, theirs in _CONFIG_KEYS.items()},
        "rope_theta": shape.rope_theta,
        "rope_scaling": None if scaling.kind == "none" else rope,
    }


def source_rows(name: str, rows: int, shape: Architecture) -> dict[str, Tensor]:
    """The Hugging Face tensors that make up our parameter `name`, each with the ascending rows it fills."""
    module, _, kind = name.rpartition(".")
    prefix = ""
    if module.startswith("blocks."):
        _, layer, module = module.split(".", 2)
        prefix = f"model.layers.{layer}."
    index = torch.arange(rows)
    if module == "attention.qkv":
        groups = index.view(shape.n_kv_heads, -1, shape.head_dim)
        q, k, v = groups[:, :-2], groups[:, -2], groups[:, -1]
        parts = {"self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v}
    elif module == "feed_forward.gate_up":
        parts = {"mlp.gate_proj": index[0::2], "mlp.up_proj": index[1::2]}
    else:
        parts = {_RENAMED[module]: index}
    return {f"{prefix}{part}.{kind}": filled.flatten() for part, filled in parts.items()}


def weight_files(source: str) -> list[Path]:
    """Downloads them if need be. Only safetensors will do: the older .bin files are pickles."""
    folder = _folder(source, WEIGHTS_FILE, INDEX_FILE, "model-*.safetensors")
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).exists():
        raise UserError(f"model.init_from: {source} has neither {WEIGHTS_FILE} nor {INDEX_FILE}")
    return [folder / name for name in sorted(set(_read_json(folder / INDEX_FILE)["weight_map"].values()))]


@torch.no_grad()
def load_pretrained(model: Llama, source: str) -> None:
    """Each rank reads only the rows and columns that it holds."""
    with ExitStack() as open_files:
        stored: dict[str, Any] = {}
        for path in weight_files(source):
            try:
                file = open_files.enter_context(safe_open(path, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise UserError(f"model.init_from: cannot read {path}: {error}") from None
            stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        if model.shape.tie_embeddings:
            _drop_copy_of_embedding(stored)
        for name, parameter in model.named_parameters():
            for key, rows in source_rows(name, len(parameter), model.shape).items():
                expected = [len(rows), *parameter.shape[1:]]
                found = stored[key].get_shape() if key in stored else "no such tensor"
                if found != expected:
                    raise UserError(
                        f"model.init_from: expected {key} of shape {expected} in {source}: {found}"
                    )
                _copy_rows(stored.pop(key), rows, local_shard(parameter))
    if unused := [key for key in stored if not key.endswith("rotary_emb.inv_freq")]:
        raise UserError(
            f"model.init_from: {source} has weights that its config has no place for: {unused[:3]}"
        )


def _drop_copy_of_embedding(stored: dict[str, Any]) -> None:
    """Some tied models store the head all the same. One that is not a copy stays, to be refused."""
    head, embedding = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
    if head is not None and embedding is not None and torch.equal(head[:], embedding[:]):
        del stored["lm_head.weight"]


def _copy_rows(stored: Any, rows: Tensor, shard: LocalShard) -> None:
    mine, *columns = shard.slices
    start, stop = int((rows < mine.start).sum()), int((rows < mine.stop).sum())
    if start < stop:
        shard.values[rows[start:stop] - mine.start] = stored[(slice(start, stop), *columns)].to(shard.values)
