"""Triton kernels. Import them after `hardware.uses_kernels`: CPU builds have no Triton."""
