"""Runs a row of modules in as few chains as hooks, unconverted layers and tensor parallel allow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard

from .._torch.dtensors import from_local, local_parameter, to_local, waited
from .._torch.internals import has_hooks
from ..cast.opaque import graph_node
from ..layers.linear import Float8Linear
from ..layers.passes import Linear
from ..ops.chain import run_chain
from ..ops.norm import NormStage, RMSNorm
from ..ops.rope import RotaryStage
from ..ops.swiglu import SwiGLU
from .plans import gather_for, scatter_for


class AddAndNorm(NamedTuple):
    """Adds its input to the residual stream, or starts one, and gives what `module` makes of that."""

    module: nn.Module


def fused(
    modules: Sequence[nn.Module | AddAndNorm | RotaryStage], x: Tensor, residual: Tensor | None = None
) -> tuple[tuple[Tensor, ...], Any]:
    """The results of `modules` in turn, and the residual stream. Every other module is a linear layer.

    A module that has hooks, or is wrapped or not converted, is called as usual.

    Under tensor parallel the stream is a DTensor, and the layers have no plan. One that is split by outputs
    gathers its input, one that is split by inputs sums its output into the stream's layout, and tensors
    between the two are local.
    """
    row = _Row(x, residual)
    for index, module in enumerate(modules):
        following = modules[index + 1] if index + 1 < len(modules) else None
        into = following if isinstance(following, nn.Module) else None
        if isinstance(module, RotaryStage):
            row.stages.append(module)
        elif isinstance(module, AddAndNorm):
            _add_norm(row, module.module, into)
        elif isinstance(module, SwiGLU):
            if is_plain(module, SwiGLU) and is_plain(into, Float8Linear):
                row.stages.append(module.stage())
            else:
                row.values = (module(row.run(), into=into),)
        else:
            _add_layer(row, module)
    row.run()
    return row.values, row.residual


class _Row:
    """Values, and the stages that have yet to run on them."""

    def __init__(self, x: Tensor, residual: Tensor | None) -> None:
        self.values: tuple[Tensor, ...] = (x,)
        self.residual: Any = residual
        self.stages: list[Any] = []

    @property
    def is_tensor_parallel(self) -> bool:
        return isinstance(self.values[0] if self.residual is None else self.residual, DTensor)

    def run(self) -> Tensor:
        if any(isinstance(stage, NormStage) for stage in self.stages):
            results = _run_locally(tuple(self.stages), self.values[0], self.residual, True)
            self.values, self.residual = results[:-1], results[-1]
        elif self.stages:
            self.values = _run_locally(tuple(self.stages), self.values[0], None, False)
        self.stages = []
        return self.values[0]


def _add_norm(row: _Row, norm: Any, into: nn.Module | None) -> None:
    if not is_plain(norm, RMSNorm):
        x = row.run()
        row.residual = x if row.residual is None else x + row.residual
        row.values = (norm(row.residual, into=into) if isinstance(norm, RMSNorm) else norm(row.residual),)
    elif is_plain(into, Float8Linear) and not row.is_tensor_parallel:
        row.stages.append(norm.stage())
    else:
        x = row.run()
        x, row.residual = norm.after_adding(x, row.residual, into)
        row.values = (x,)


def _add_layer(row: _Row, layer: Any) -> None:
    # FSDP's shards are DTensors too, with its own mesh axes first.
    is_split = row.is_tensor_parallel and hasattr(layer, "weight")
    split = layer.weight.placements[-1].dim if is_split else None
    if split == 0:
        row.values = (gather_for(layer, row.run()),)  # type: ignore[arg-type]
    if is_plain(layer, Float8Linear) and (split != 1 or layer.bias is None):
        row.stages.append(layer.stage())
        output = _spread(row.run(), row.residual, layer.out_features, True) if split == 1 else None
    else:
        x = row.run()
        output = layer(_spread(x, row.residual, layer.in_features, False) if split == 1 else x)
        row.values = (output.to_local() if split == 0 else output,)
    if split == 1:
        assert isinstance(row.residual, DTensor)
        row.values = (scatter_for(layer, output, row.residual.placements[0]),)  # type: ignore[arg-type]


def is_plain(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run the `forward` of `kind`, and nothing else."""
    if module is None or type(module).forward is not kind.forward:
        return False
    return "forward" not in module.__dict__ and not has_hooks(module)


@torch.compiler.allow_in_graph
def _spread(local: Tensor, stream: DTensor, width: int, is_output: bool) -> DTensor:
    """The input or the output of a layer that is split by inputs."""
    # Made here, as Dynamo in torch 2.11 cannot pass a placement to a function of the graph.
    placement = Partial() if is_output else Shard(local.dim() - 1)
    return from_local(local, stream.device_mesh, [placement], (*local.shape[:-1], width))


@graph_node
def _run_locally(
    stages: tuple[Any, ...], x: Tensor, residual: Tensor | None, gives_residual: bool
) -> tuple[Tensor, ...]:
    def local(parameter: Any) -> Any:
        return (
            local_parameter(parameter, parameter.placements) if isinstance(parameter, DTensor) else parameter
        )

    shards = [
        stage._replace(weight=local(stage.weight), bias=local(stage.bias))
        if isinstance(stage, Linear)
        else stage
        for stage in stages
    ]
    # Each rank's gradient for a gathered input covers only its own outputs.
    x = to_local(x, [Partial()]) if isinstance(x, DTensor) else waited(x)
    return run_chain(shards, x, residual, None, gives_residual)
