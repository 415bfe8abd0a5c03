"""Runs and compiles the Triton kernels on a machine with no GPU."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import pkgutil
import sys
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
    return mock.patch("fp8dist.hardware._runs_triton", return_value=False)


def _start_interpreter():
    import fp8dist.hardware

    fp8dist.hardware._runs_triton = functools.cache(lambda device: True)
    torch.set_num_threads(1)
    correct_interpreter()


@contextlib.contextmanager
def compiled_for_sm90():
    """Compiles for an H100 each kernel that the block launches on meta tensors; yields the binaries."""
    from fp8dist.kernels import launch

    binaries, seen = [], set()
    real_launch = launch.launch

    def compile_instead(kernel, programs, *args, writes, updates=(), **constants):
        real_launch(kernel, programs, *args, writes=writes, updates=updates, **constants)
        key = (kernel, str([getattr(arg, "dtype", type(arg)) for arg in args]), str(constants))
        if key not in seen:
            seen.add(key)
            binaries.append(_compile(kernel, args, dict(constants)))

    def launchers():
        modules = [module for name, module in sys.modules.items() if name.startswith("fp8dist.kernels.")]
        return [module for module in modules if module is not launch and hasattr(module, "launch")]

    for module in pkgutil.iter_modules(sys.modules["fp8dist.kernels"].__path__):
        importlib.import_module(f"fp8dist.kernels.{module.name}")
    with contextlib.ExitStack() as patches:
        for module in launchers():
            patches.enter_context(mock.patch.object(module, "launch", compile_instead))
        yield binaries


def _compile(kernel, args, constants):
    """Specialises the arguments as a real launch would."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    options = {name: constants.pop(name) for name in list(constants) if name not in kernel.arg_names}
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (parameter, arg) in enumerate(zip(kernel.params, args, strict=False)):
        is_specialised = type(arg) is int and not parameter.do_not_specialize
        if arg is None or parameter.is_constexpr or (is_specialised and arg == 1):
            constants[parameter.name] = arg
            continue
        signature[parameter.name] = mangle_type(arg)
        if isinstance(arg, torch.Tensor) or (is_specialised and arg % 16 == 0):
            aligned[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


class KernelLaunches(TorchDispatchMode):
    """Collects the name, reads and writes of each kernel launched on meta tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "fp8dist::kernel":
            self.calls.append(args)
        return func(*args, **(kwargs or {}))
