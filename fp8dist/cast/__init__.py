"""From high precision to FP8: the definition, the kernels and the CPU's shortcuts."""
