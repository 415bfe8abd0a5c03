"""The families of models that the trainer trains. They import with torch alone."""

from ..architecture import Architecture
from .family import ActivationCheckpointing, LanguageModel, Unsupported
from .llama import Block, Llama

__all__ = [
    "ActivationCheckpointing",
    "Block",
    "LanguageModel",
    "Llama",
    "Unsupported",
    "family_importing",
    "family_of",
]

_FAMILIES: dict[str, type[LanguageModel]] = dict.fromkeys(Llama.model_types, Llama)


def family_of(shape: Architecture) -> type[LanguageModel]:
    """Every `Architecture` describes a Llama."""
    return Llama


def family_importing(model_type: object) -> type[LanguageModel]:
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise Unsupported("model_type", model_type, tuple(_FAMILIES))
    return _FAMILIES[model_type]
