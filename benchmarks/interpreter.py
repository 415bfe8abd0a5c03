"""Triton's interpreter, which runs kernels on CPU tensors, made to compute what a GPU does."""

import dataclasses
import functools

import numpy as np
import torch


@functools.cache
def correct_interpreter() -> None:
    """For a process that had TRITON_INTERPRET=1 when it imported Triton."""
    _round_as_hardware()
    _loop_over_tensors()
    _skip_idle_work()


def _round_as_hardware() -> None:
    import triton.language as tl
    from triton.runtime import interpreter

    np.seterr(all="ignore")
    formats = {
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e5: torch.float8_e5m2,
        tl.bfloat16: torch.bfloat16,
    }
    builder = interpreter.InterpreterBuilder

    # The interpreter misrounds to these formats and misreads their subnormals and NaN. Do as the
    # hardware does: round to nearest even, and saturate FP8.
    def corrected(original):
        def convert(self, source, target, *rounding):
            have, want = source.dtype.scalar, target.scalar
            if have == tl.float32 and want in formats:
                values, dtype = torch.tensor(np.array(source.data)), formats[want]
                if dtype.itemsize == 1:
                    values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
                bits = values.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16)
                return interpreter.TensorHandle(bits.numpy(), want)
            if have in formats and want == tl.float32:
                values = torch.tensor(np.array(source.data)).view(formats[have]).float()
                return interpreter.TensorHandle(values.numpy(), want)
            return original(self, source, target, *rounding)

        return convert

    builder.create_fp_to_fp = corrected(builder.create_fp_to_fp)
    builder.cast_impl = corrected(builder.cast_impl)


def _loop_over_tensors() -> None:
    """Triton 3.6 takes a loop's bounds with a conversion that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _skip_idle_work() -> None:
    """More than half of the interpreter's time goes to two things that change no result."""
    from triton.runtime import interpreter

    # It computes whether each integer operation overflows, and asserts that only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language for each call of a helper, where once a launch and module is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
