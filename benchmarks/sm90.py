"""Builds the kernels of the trainer's block for an H100, with no GPU, and says what the assembler made.

python -m benchmarks.sm90 [--shape NAME ...] [SETUP ...]
"""

import argparse
import contextlib
import dataclasses
import re
import subprocess
import tempfile
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from fp8dist_train.model.rope import rotation_table

from .compiled_traffic import LENGTH, SEQUENCES, SHAPES, parse_setup
from .contenders import build_model
from .counting import AsOnCuda
from .library_modules import library_modules
from .measuring import print_table


class Built(NamedTuple):
    name: str
    binary: Any

    def _dump(self, option: str) -> str:
        import triton

        with tempfile.NamedTemporaryFile() as file:
            file.write(self.binary.asm["cubin"])
            file.flush()
            return subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True, stderr=subprocess.DEVNULL
            )

    def resources(self) -> tuple[int, int]:
        """A thread's registers, and the bytes that it spills."""
        registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", self._dump("--dump-resource-usage"))[0]
        return int(registers), int(stack)

    def instructions(self) -> Counter[str]:
        return Counter(re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][\w.]*)", self._dump("--dump-sass")))

    def narrow_accesses(self) -> int:
        """Instructions that load or store one or two bytes of global memory."""
        return sum(
            n for name, n in self.instructions().items() if re.match(r"(LDG|STG)\..*[US](8|16)\b", name)
        )

    def matrix_accesses(self) -> list[tuple[int, int]]:
        """For each load or store of a matrix's elements, the adjacent bytes of a thread and of a warp."""
        code = self.binary.asm["ttgir"]
        layouts = {
            name: [[int(n) for n in numbers.split(",")] for numbers in re.findall(r"\[(.*?)\]", fields)]
            for name, fields in re.findall(r"^(#blocked\d*) = #ttg.blocked<(.*)>", code, re.M)
        }
        operation = r"(?:tt\.load|tt\.store|copy_global_to_local)"
        pattern = operation + r" .*tensor<\d+x(\d+)x!tt.ptr<(f8\w+|i8|b?f16)>, (#blocked\d*)>"
        accesses = []
        for width, dtype, layout in re.findall(pattern, code):
            per_thread, threads = layouts[layout][:2]
            size = 2 if dtype.endswith("16") else 1
            accesses.append((per_thread[1] * size, min(per_thread[1] * threads[1], int(width)) * size))
        return accesses


@contextlib.contextmanager
def compiled_for_sm90(capability: int = 90) -> Iterator[list[Built]]:
    """Compiles each kernel that the block launches on meta tensors, specialised as a real launch would be."""
    import triton
    from triton.backends.compiler import GPUTarget

    from fp8dist.cast.kernels import launch

    built: list[Built] = []
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm{capability}",
        get_current_stream=lambda device: 0,
    )

    def compile_too(
        kernel: Any, programs: int, *args: Any, writes: Any, updates: Any = (), **constants: Any
    ) -> None:
        launch.launch(kernel, programs, *args, writes=writes, updates=updates, **constants)
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            binary = kernel.warmup(*args, grid=(programs,), **constants)
        if all(binary is not earlier.binary for earlier in built):
            built.append(Built(constants.get("LOAD", kernel).fn.__name__, binary))

    with contextlib.ExitStack() as patches:
        for module in library_modules():
            if module is not launch and vars(module).get("launch") is launch.launch:
                patches.enter_context(mock.patch.object(module, "launch", compile_too))
        yield built


def block_kernels(setup: str, shape: str) -> list[Built]:
    sizes = dataclasses.replace(SHAPES[shape], n_layers=1, vocab_size=256)
    block = build_model(parse_setup(setup), sizes, "meta", torch.bfloat16, torch.bfloat16).blocks[0]
    x = torch.empty(SEQUENCES, LENGTH, sizes.dim, dtype=torch.bfloat16, device="meta", requires_grad=True)
    table = rotation_table(sizes, LENGTH, x.device).bfloat16()
    with compiled_for_sm90() as built:
        for _ in range(2):  # Delayed scaling has a history from its second step.
            with AsOnCuda():
                output = block(x, table)
            output.backward(torch.empty_like(output))
    return built


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "setups", nargs="*", default=["lean:rowwise"], help="as for benchmarks.compiled_traffic"
    )
    parser.add_argument("--shape", choices=SHAPES, action="append", help="may be repeated; 1b by default")
    options = parser.parse_args()
    for shape in options.shape or ["1b"]:
        for setup in options.setups:
            rows = []
            for kernel in block_kernels(setup, shape):
                accesses, warps = kernel.matrix_accesses(), kernel.binary.metadata.num_warps
                narrowest = [min(widths) for widths in zip(*accesses, strict=True)] or ["", ""]
                rows.append(
                    (kernel.name, warps, *kernel.resources(), kernel.instructions().total(), *narrowest)
                )
            columns = "warps", "registers", "spilled", "instructions", "least bytes a thread", "a warp"
            print_table((f"{shape} {setup}", *columns), rows)


if __name__ == "__main__":
    main()
