"""All that the rest of the trainer knows of a model."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement

from ..architecture import Architecture

ActivationCheckpointing = Literal["none", "feed_forward", "full"]


class LanguageModel(nn.Module, ABC):
    """A subclass is a family: it says how its models are built, laid out over ranks, imported and exported.

    `forward(tokens, targets, bounds)` gives the mean loss in fp32 over the targets that count, or the logits
    if there are no targets. With `bounds`, as `Batch.bounds` gives them, each document runs as if alone.
    """

    model_types: ClassVar[tuple[str, ...]]
    """The values of `model_type` in a Hugging Face config.json that this family imports."""

    shape: Architecture
    embedding: nn.Module
    blocks: nn.ModuleList
    norm: nn.Module
    head: nn.Module

    # Build

    @classmethod
    def build(cls, shape: Architecture, **options: Any) -> "LanguageModel":
        """On the default device, and not initialised."""
        return cls(shape, **options)

    @abstractmethod
    def residual_writers(self) -> list[nn.Module]:
        """The layers whose output is added to the residual stream."""

    @abstractmethod
    def tie_embeddings(self) -> None:
        """To be called again after anything that replaces parameters one module at a time."""

    @abstractmethod
    def use_fastest_attention(self, device: torch.device) -> None: ...

    @abstractmethod
    def compile_blocks(self, is_tensor_parallel: bool) -> None: ...

    # Plan

    @abstractmethod
    def plan_tensor_parallel(self, stream: Placement) -> dict[nn.Module, Placement]:
        """Readies the model for a residual stream laid out as `stream`. Says how each layer is split."""

    @staticmethod
    @abstractmethod
    def split_sizes(shape: Architecture) -> dict[str, int]:
        """The settings that the degree of tensor parallel must divide."""

    # Import and export

    @staticmethod
    @abstractmethod
    def import_config(config: dict[str, Any]) -> Architecture:
        """Of a Hugging Face config.json. Raises `Unsupported` for what the family cannot compute."""

    @staticmethod
    @abstractmethod
    def export_config(shape: Architecture) -> dict[str, Any]: ...

    @staticmethod
    @abstractmethod
    def source_rows(name: str, rows: int, shape: Architecture) -> dict[str, Tensor]:
        """The Hugging Face tensors that make up parameter `name`, each with the ascending rows it fills."""


class Unsupported(Exception):
    """A key of a Hugging Face config has a value that no family computes."""

    def __init__(self, key: str, value: Any, allowed: tuple[Any, ...]) -> None:
        choices = ", ".join(repr(choice) for choice in allowed if choice is not None) or "leaving it out"
        super().__init__(f"{key} = {value!r}. Supported: {choices}.")
