"""SwiGLU and its gradient, as sources of a cast."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..cast.kernels import tuning
from ..cast.kernels.blocks import Stored, as_argument, load_block
from ..cast.kernels.cast import Loader
from ..cast.kernels.outputs import NO_OUTPUT, Output, casting, emit, result_of
from ..cast.operands import Target, shape_of, stored
from ..recipe import BLOCK


class _Arguments(NamedTuple):
    pairs: Stored
    grad: Stored
    units: int
    byproduct: Output
    END: None = None


@triton.jit
def _sigmoid(x):
    """Five instructions, where `tl.sigmoid` takes twelve to care for subnormal results."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _gate_and_up(pairs):
    return tl.split(tl.reshape(pairs, [pairs.shape[0], pairs.shape[1] // 2, 2]))


@triton.jit
def load_gated(source, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    pairs = load_block(source.pairs, row, 2 * column, rows, 2 * columns, BLOCK_ROWS, 2 * BLOCK_COLUMNS)
    emit(source.byproduct, pairs, row, 2 * column, rows, 2 * columns)
    gate, up = _gate_and_up(pairs)
    return gate * _sigmoid(gate) * up


@triton.jit
def load_gated_gradient(
    source, row, column, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    pairs = load_block(source.pairs, row, column, rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    # The hint keeps what the division hides: that loads and stores of the half-width blocks are aligned.
    half = tl.multiple_of(column // 2, BLOCK_COLUMNS // 2)
    grads = load_block(source.grad, row, half, rows, source.units, BLOCK_ROWS, BLOCK_COLUMNS // 2)
    gate, up = _gate_and_up(pairs)
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    emit(source.byproduct, silu * up, row, half, rows, source.units)
    both = tl.join(grads * up * (sigmoid + silu * (1 - sigmoid)), grads * silu)
    return tl.reshape(both, pairs.shape)


def loader(gated: Any) -> Loader:
    arguments = _Arguments(as_argument(gated.pairs), as_argument(None), gated.shape[1], NO_OUTPUT)
    return _writing(Loader(load_gated, arguments, width=2), gated.kept, shape_of(gated.pairs), False)


def gradient_loader(gradient: Any) -> Loader:
    shape, hidden = shape_of(gradient.grad), gradient.hidden
    arguments = _Arguments(as_argument(gradient.pairs), as_argument(gradient.grad), shape[1], NO_OUTPUT)
    block = tuning.WHOLE_TILES if hidden and BLOCK in hidden.tile else tuning.SWIGLU_GRADIENT
    return _writing(Loader(load_gated_gradient, arguments, block=block), hidden, shape, True)


def _writing(loader: Loader, target: Target | None, shape: tuple[int, int], is_flipped: bool) -> Loader:
    """`loader`, with this cast as its by-product."""
    loader = loader._replace(rereading=loader.arguments)
    if target is None:
        return loader
    output = casting(stored(loader.arguments), shape, target, is_flipped)
    cast = result_of(target, is_flipped, output.data, output.new_scale)
    return loader._replace(
        arguments=loader.arguments._replace(byproduct=output), writes=output.written, byproducts=(cast,)
    )
