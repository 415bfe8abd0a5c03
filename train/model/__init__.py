"""The models that the trainer trains. They import with torch alone."""

from .llama import ActivationCheckpointing, Block, Llama

__all__ = ["ActivationCheckpointing", "Block", "Llama"]
