"""Runs and compiles the Triton kernels on a machine with no GPU."""

import functools
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.interpreter import correct_interpreter

needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed"
)

_interpreter = None


def interpret(function, *args):
    """Calls `function` in a process where CPU tensors take the kernels, through Triton's interpreter.

    Inside it, `with reference():` switches back to the plain PyTorch definitions.
    """
    global _interpreter
    if _interpreter is None:
        # Triton chooses the interpreter when it is imported, so this needs a fresh process.
        context = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            _interpreter = ProcessPoolExecutor(1, context, initializer=_start_interpreter)
            _interpreter.submit(int).result()
    return _interpreter.submit(function, *args).result()


def reference():
    return mock.patch("fp8dist.cast.hardware._runs_triton", return_value=False)


def _start_interpreter():
    import fp8dist.cast.hardware

    fp8dist.cast.hardware._runs_triton = functools.cache(lambda device: True)
    torch.set_num_threads(1)
    correct_interpreter()


class KernelLaunches(TorchDispatchMode):
    """Collects the name, reads and writes of each kernel launched on meta tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "fp8dist::kernel":
            self.calls.append(args)
        return func(*args, **(kwargs or {}))
