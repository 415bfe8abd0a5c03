"""Triton kernels for eager mode. Import them only after `hardware.uses_kernels`: CPU builds have no Triton."""
