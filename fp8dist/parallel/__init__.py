"""Activations and gradients between ranks, in FP8."""
