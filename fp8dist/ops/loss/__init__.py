"""The output head, fused with cross-entropy."""
