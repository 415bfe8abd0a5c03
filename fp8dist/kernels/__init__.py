"""Triton kernels for eager mode. Import them after `hardware.uses_kernels`: CPU builds have no Triton."""
