"""Layers that keep FP8 casts, and the logits, out of memory."""

from .producers import RMSNorm, SwiGLU

__all__ = ["RMSNorm", "SwiGLU"]
