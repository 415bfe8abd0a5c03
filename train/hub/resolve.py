"""The settings that a config leaves to its pretrained model and its tokenizer."""

import dataclasses

from ..config import Config, ModelConfig
from ..data import load_tokenizer
from .pretrained import read_architecture


def resolve(config: Config) -> Config:
    """Fills in what `model.init_from` and the tokenizer decide."""
    model, data = config.model, config.data
    if model.init_from:
        model = ModelConfig(**vars(read_architecture(model.init_from)), init_from=model.init_from)
        if "tokenizer" not in data.model_fields_set:
            data = data.model_copy(update={"tokenizer": model.init_from})
    elif not model.vocab_size:
        model = dataclasses.replace(model, vocab_size=load_tokenizer(data.tokenizer).vocab_size)
    return config.model_copy(update={"model": model, "data": data})
