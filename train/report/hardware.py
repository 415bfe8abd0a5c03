"""A device's peak speed and peak memory."""

import re
import resource
import sys
import time

import torch

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure for a known GPU. For any other device, the best of a few matmuls."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        for model, peak in _PEAK_TFLOPS.items():
            if re.search(rf"{model}\b", torch.cuda.get_device_name(device)):
                return peak
    size = 8192 if on_gpu else 384
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
    fastest = float("inf")
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - began)
    return 2 * size**3 / fastest / 1e12


def peak_memory_gib(device: torch.device) -> float:
    """Since the start: the allocator's reserve on a GPU, and the resident size of the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
