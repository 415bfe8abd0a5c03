"""Layers that keep FP8 casts, and the logits, out of memory."""

from .cross_entropy import CrossEntropyHead
from .norm import RMSNorm
from .swiglu import SwiGLU

__all__ = ["CrossEntropyHead", "RMSNorm", "SwiGLU"]
