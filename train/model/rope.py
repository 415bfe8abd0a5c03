"""The angles of the rotary position embeddings."""

import math

import torch
from torch import Tensor

from ..architecture import Architecture


def rotation_table(shape: Architecture, seq_len: int, device: torch.device) -> Tensor:
    """Cosines and sines in fp32, as [2, seq_len, head_dim / 2]."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device=device) / shape.head_dim
    frequencies = 1 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling.kind == "linear":
        frequencies = frequencies / scaling.factor
    elif scaling.kind == "llama3":
        turns = scaling.original_seq_len * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    positions = torch.arange(seq_len, dtype=torch.float32, device=device)
    angles = positions.view(-1, 1) * frequencies
    return torch.stack([angles.cos(), angles.sin()])
