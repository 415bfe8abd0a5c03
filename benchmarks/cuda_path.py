"""Sends CPU tensors down fp8dist's CUDA path, and closes the ways round it. Needs TRITON_INTERPRET=1."""

import importlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._functorch.config
from torch import Tensor

from fp8dist.cast import definition, hardware
from fp8dist.cast.operands import Quantized
from fp8dist.gemm import table
from fp8dist_train.run import build

from . import cuda_attention
from .cuda_product import hopper_scaled_mm, scaling_of
from .interpreter import correct_interpreter
from .library_modules import library_modules


class LeftTheCudaPath(RuntimeError):
    pass


class Calls(NamedTuple):
    launches: Counter[str]
    """By kernel: Triton's, and those of variable-length attention."""
    products: Counter[str]
    """By kind of scaling."""


@contextmanager
def _replaced(original: Callable[..., Any], replacement: Callable[..., Any]) -> Iterator[None]:
    """In every module of the library and the trainer, under whatever name it was imported."""
    with ExitStack() as patches:
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] in ("fp8dist", "fp8dist_train"):
                for name in [name for name, value in vars(module).items() if value is original]:
                    patches.enter_context(mock.patch.object(module, name, replacement))
        yield


@contextmanager
def _interpreted_kernels(launches: Counter[str]) -> Iterator[None]:
    from triton.runtime.interpreter import InterpretedFunction

    correct_interpreter()
    run = InterpretedFunction.run

    def counted(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        launches[kernel.fn.__name__] += 1
        return run(kernel, *args, **kwargs)

    with mock.patch.object(InterpretedFunction, "run", counted):
        yield


@contextmanager
def _modelled_products(products: Counter[str], hopper_cublas: bool) -> Iterator[None]:
    """Replaces the operator's CPU kernel, so that compiled code meets it too, with Inductor's own strides."""

    def product(
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        bias: Tensor | None = None,
        scale_result: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        scaling, dtype = scaling_of(a, b, a_scale, b_scale), out_dtype or a.dtype
        if not hopper_cublas and (scaling == "blockwise" or (scaling == "rowwise" and dtype.itemsize != 2)):
            raise LeftTheCudaPath(f"without Hopper's cuBLAS there is no {scaling} product in {dtype}")
        products[scaling] += 1
        result = hopper_scaled_mm(
            a, b, a_scale, b_scale, bias, out_dtype=dtype, use_fast_accum=use_fast_accum
        )
        return result if out is None else out.copy_(result)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            for overload in ("_scaled_mm", "_scaled_mm.out"):
                library.impl(overload, product, "CPU")
        yield


@contextmanager
def modelled_attention(launches: Counter[str]) -> Iterator[None]:
    """Gives the CPU the two kernels that PyTorch's variable-length attention calls."""

    def counted(name: str, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        launches[name] += 1
        return cuda_attention.KERNELS[name](*args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in cuda_attention.KERNELS:
            library.impl(name, partial(counted, name), "CPU")
        yield


@contextmanager
def _without_fallbacks() -> Iterator[None]:
    emulate, quantize = table.emulated, definition.quantize

    # An empty tensor leaves a GPU nothing to do either.
    def refuse_product(a: Quantized, b: Quantized, *args: Any, **kwargs: Any) -> Tensor:
        if a.data.numel() and b.data.numel():
            raise LeftTheCudaPath("a product was emulated")
        return emulate(a, b, *args, **kwargs)

    def refuse_cast(matrix: Tensor, *args: Any, **kwargs: Any) -> Quantized:
        if matrix.numel():
            raise LeftTheCudaPath("a cast ran in plain PyTorch, and not in a kernel")
        return quantize(matrix, *args, **kwargs)

    refused = {key: refuse_product for key, call in table.CALLS.items() if call is emulate}
    with (
        _replaced(emulate, refuse_product),
        mock.patch.dict(table.CALLS, refused),
        _replaced(quantize, refuse_cast),
    ):
        yield


@contextmanager
def cuda_path_on_cpu(hopper_cublas: bool = True) -> Iterator[Calls]:
    calls, compute_dtype = Calls(Counter(), Counter()), build.compute_dtype
    # A module that was first imported inside the block would keep the replacements after it.
    library_modules()
    importlib.import_module("fp8dist_train.session")
    with (
        hardware.as_on_h100(),
        _replaced(hardware.architecture, lambda device: "hopper" if hopper_cublas else "other"),
        _replaced(compute_dtype, lambda config, device: compute_dtype(config, torch.device("cuda"))),
        _interpreted_kernels(calls.launches),
        _modelled_products(calls.products, hopper_cublas),
        modelled_attention(calls.launches),
        _without_fallbacks(),
        # This cache's key does not tell a graph that was traced here from an ordinary CPU run's.
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield calls
