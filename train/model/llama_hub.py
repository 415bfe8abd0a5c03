"""How our Llama's settings and weights correspond to those of a Hugging Face Llama or Qwen2."""

from typing import Any

import torch
from torch import Tensor

from ..architecture import Architecture, RopeScaling
from .family import Unsupported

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


def import_config(config: dict[str, Any]) -> Architecture:
    config = _DEFAULTS | {key: value for key, value in config.items() if value is not None}
    # transformers 4 writes rope_theta and rope_scaling; version 5 joins them in rope_parameters.
    config |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = config.setdefault("rope_type", config.get("type", "default"))
    for key, allowed in _SUPPORTED.items():
        if config.get(key) not in allowed:
            raise Unsupported(key, config.get(key), allowed)
    extra = {ours: config[theirs] for ours, theirs in _LLAMA3_KEYS.items()} if kind == "llama3" else {}
    return Architecture(
        **{ours: config[theirs] for ours, theirs in _CONFIG_KEYS.items()},
        qkv_bias=config["model_type"] == "qwen2",
        rope_theta=config.get("rope_theta", 10_000.0),
        rope_scaling=RopeScaling() if kind == "default" else RopeScaling(kind, config["factor"], **extra),
    )


def export_config(shape: Architecture) -> dict[str, Any]:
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
