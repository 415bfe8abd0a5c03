"""SwiGLU, which saves only its own input, and if asked in FP8."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from .._torch.dtensors import from_local, summed, to_local, waited
from ..cast import definition
from ..cast.opaque import graph_node
from ..cast.operands import Matrix, Quantized, Target, shape_of
from ..layers.caster import Caster
from ..recipe import E4M3, ROW_BLOCK
from .chain import Forward, Gradients, Kind, run_chain
from .producer import ProducerModule


class SwiGLU(ProducerModule):
    """`silu(gate) * up`. If `into` is a Float8Linear, returns that layer's FP8 input.

    The input's columns alternate, gate first, so that each tensor-parallel shard holds whole pairs.
    `save_fp8` keeps only the input for backward, at one byte an element; the next layer recomputes its own
    input from that. It rounds the gradients, and leaves the output as it is.
    """

    def __init__(self, save_fp8: bool = False) -> None:
        super().__init__()
        self.save_fp8 = save_fp8

    def forward(self, x: Tensor, into: nn.Module | None = None) -> Tensor:
        return _swiglu(self.stage(), x, self._caster(into, x))

    def stage(self) -> "SwiGLUStage":
        return SwiGLUStage(self.save_fp8)

    def extra_repr(self) -> str:
        return f"save_fp8={self.save_fp8}"


class SwiGLUStage(NamedTuple):
    save_fp8: bool

    @property
    def parameters(self) -> tuple[()]:
        return ()

    def forward(self, flow: Forward) -> "Gated":
        _check_pairs(shape_of(flow.value)[1])
        keeps_fp8 = self.save_fp8 and flow.needs_grad
        gated = Gated(flow.value, Target(E4M3, ROW_BLOCK) if keeps_fp8 else None)
        byproducts = flow.write(gated)
        saved = Gated(*byproducts) if keeps_fp8 else gated
        # Outside a chain, recomputing from 16 bits would take a pass that reads four times what it saves.
        flow.origin = saved if keeps_fp8 or flow.reader_is_in_chain else None
        return saved


class Gated(NamedTuple):
    """SwiGLU of alternating gate and up columns. With `kept`, their cast is the by-product."""

    pairs: Matrix
    kept: Target | None = None

    @property
    def kind(self) -> Kind:
        return "activation"

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = shape_of(self.pairs)
        return rows, columns // 2

    def values(self) -> Tensor:
        gate, up = _gate_and_up(self.pairs)
        return F.silu(gate) * up

    def byproducts(self) -> tuple[Quantized, ...]:
        return (definition.quantize(definition.values(self.pairs), self.kept),) if self.kept else ()

    def again(self, byproducts: tuple[Quantized, ...]) -> "Gated":
        return Gated(self.pairs)

    def loader(self) -> Any:
        from . import swiglu_kernel

        return swiglu_kernel.loader(self)

    def backward(self, gradients: Gradients) -> tuple[()]:
        gradients.value = GatedGradient(self.pairs, gradients.value, gradients.recast_input)
        return ()


class GatedGradient(NamedTuple):
    """The gradient of SwiGLU's input. With `hidden`, the by-product is that cast of its transposed output."""

    pairs: Matrix
    grad: Matrix
    hidden: Target | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return shape_of(self.pairs)

    def values(self) -> Tensor:
        (gate, up), grad = _gate_and_up(self.pairs), definition.values(self.grad)
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        return torch.stack([grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu], 2).flatten(1)

    def byproducts(self) -> tuple[Quantized, ...]:
        return (definition.quantize(Gated(self.pairs).values().t(), self.hidden),) if self.hidden else ()

    def again(self, byproducts: tuple[Quantized, ...]) -> "GatedGradient":
        return GatedGradient(self.pairs, self.grad)

    def loader(self) -> Any:
        from . import swiglu_kernel

        return swiglu_kernel.gradient_loader(self)


def _gate_and_up(pairs: Matrix) -> tuple[Tensor, Tensor]:
    values = definition.values(pairs)
    # Unit strides: silu of a strided view is several times slower on a CPU.
    return values[:, 0::2].contiguous(), values[:, 1::2]


def _check_pairs(width: int) -> None:
    if width % 2:
        raise ValueError(f"SwiGLU needs whole gate and up pairs on each rank, got {width} columns")


@graph_node
def _swiglu(stage: SwiGLUStage, x: Tensor, reader: Caster | None) -> Tensor:
    if not isinstance(x, DTensor):
        return run_chain([stage], waited(x), reader=reader)[0]
    x, width = summed(x), x.shape[-1]
    _check_pairs(width)
    for mesh_dim, placement in enumerate(x.placements):
        if placement == Shard(x.dim() - 1):
            width = -(-width // x.device_mesh.size(mesh_dim))
    _check_pairs(width)
    (output,) = run_chain([stage], to_local(x), reader=reader)
    return from_local(output, x.device_mesh, x.placements, (*x.shape[:-1], x.shape[-1] // 2))
