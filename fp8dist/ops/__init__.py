"""Layers that keep FP8 casts, and the logits, out of memory."""

from .loss.head import CrossEntropyHead
from .norm import RMSNorm
from .swiglu import SwiGLU

__all__ = ["CrossEntropyHead", "RMSNorm", "SwiGLU"]
