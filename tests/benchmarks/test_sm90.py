"""What the assembler makes of the block's kernels for an H100."""

import re
from unittest import mock

import pytest
import torch

import fp8dist
from benchmarks.sm90 import block_kernels, compiled_for_sm90
from fp8dist_train.architecture import Architecture
from fp8dist_train.model import Block
from fp8dist_train.model.rope import rotation_table
from tests.library.triton_tools import needs_triton

pytestmark = needs_triton

SLOW = [("lean:rowwise", shape) for shape in ("8b", "70b", "qwen2.5-1.5b")] + [("fused:rowwise", "8b")]
SLOW += [
    (f"lean:{recipe}", shape) for recipe in ("tensorwise", "blockwise", "delayed") for shape in ("1b", "70b")
]


def faults(kernel):
    ptx, accesses = kernel.binary.asm["ptx"], kernel.matrix_accesses()
    checks = {
        "spills": kernel.resources()[1] > 0,
        "too much shared memory": kernel.binary.metadata.shared > 99 * 1024,  # as much as sm89 has
        "no matrix access found": not accesses,
        "not vectorised": kernel.narrow_accesses() > 0 or any(thread < 8 for thread, _ in accesses),
        "part of a 32-byte sector": any(warp < 32 for _, warp in accesses),
        "the pattern that Triton 3.8 miscompiles": re.search(r"m(ax|in)(\.\w+)*\.NaN", ptx),
    }
    return [f"{kernel.name}: {fault}" for fault, is_found in checks.items() if is_found]


@pytest.mark.parametrize(
    ("setup", "shape"),
    [("lean:rowwise", "1b"), *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)],
)
def test_kernels_fit_in_registers_and_move_whole_vectors(setup, shape):
    kernels = block_kernels(setup, shape)
    names = {kernel.name for kernel in kernels}
    assert names >= {
        "load_normalized",
        "rope_kernel",
        "load_gated",
        "load_gated_gradient",
        "norm_backward_kernel",
    }
    assert not [fault for kernel in kernels for fault in faults(kernel)]
    # The kernels count on this instruction to saturate, and so does the interpreter's stand-in for it.
    assert any("cvt.rn.satfinite.e4m3x2.f32" in kernel.binary.asm["ptx"] for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["1b", "8b", "70b"])
def test_so_do_those_that_apply_a_products_scales(shape):
    with mock.patch("fp8dist.gemm.table.architecture", return_value="other"):
        kernels = block_kernels("lean:rowwise", shape)
    assert not [fault for kernel in kernels for fault in faults(kernel)]


def test_the_check_finds_narrow_accesses():
    with compiled_for_sm90() as built:
        fp8dist.to_float8(torch.empty(64, 1001, dtype=torch.bfloat16, device="meta"))
    assert "load_matrix: not vectorised" in faults(built[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "dtype", "tokens"),
    [("rowwise", torch.float32, 1), ("blockwise", torch.float16, 37), ("tensorwise", torch.bfloat16, 5)],
)
def test_odd_sizes_and_other_dtypes_build_too(recipe, dtype, tokens):
    """Triton makes a constant of each size that is 1, which the interpreter does not."""
    shape = Architecture(dim=18, n_heads=3, n_kv_heads=1, ffn_dim=7, qkv_bias=True)
    with torch.device("meta"):
        block = fp8dist.convert(Block(shape, save_swiglu_in_fp8=True).to(dtype), recipe)
        x = torch.empty(1, tokens, 18, dtype=dtype, requires_grad=True)
    with compiled_for_sm90() as built:
        block(x, rotation_table(shape, tokens, x.device).to(dtype)).sum().backward()
    assert "load_rotated_gradient" in {kernel.name for kernel in built}
    assert all(kernel.binary.asm["cubin"] for kernel in built)
