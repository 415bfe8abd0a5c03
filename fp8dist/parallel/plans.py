"""PyTorch's tensor-parallel plans, with their gathers in FP8. On unconverted layers they are PyTorch's."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, parallel

from ..layers.linear import Float8Linear
from .wire import can_gather, gather, scatter


class ColwiseParallel(parallel.ColwiseParallel):
    """Gathers a sharded input in FP8."""

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Any, desired_input_layouts: Any, mod: nn.Module, inputs: Any, device_mesh: DeviceMesh
    ) -> Any:
        if isinstance(mod, Float8Linear):
            input = _as_dtensor(inputs[0], device_mesh, input_layouts[0])
            if input.placements[0].is_shard():
                return gather_for(mod, input)
            inputs = (input,)
        return parallel.ColwiseParallel._prepare_input_fn(
            input_layouts, desired_input_layouts, mod, inputs, device_mesh
        )


class RowwiseParallel(parallel.RowwiseParallel):
    """Gathers the gradient of a sharded output in FP8."""

    @staticmethod
    def _prepare_output_fn(
        output_layouts: Any, use_local_output: bool, mod: nn.Module, outputs: Any, device_mesh: DeviceMesh
    ) -> Any:
        if isinstance(mod, Float8Linear) and isinstance(output_layouts[0], Shard):
            outputs = scatter_for(mod, outputs, output_layouts[0])
            return outputs.to_local() if use_local_output else outputs
        return parallel.RowwiseParallel._prepare_output_fn(
            output_layouts, use_local_output, mod, outputs, device_mesh
        )


class PrepareModuleInput(parallel.PrepareModuleInput):
    """Casts and gathers an input once for all the layers in the module that can take it.

    If anything else in the module is as wide as the input, such as a norm or a skipped layer, the input
    is gathered in high precision.
    """

    readers: list[tuple[int, list[nn.Module]]]

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        # One plan may serve many modules, and its hooks are not told which.
        plan = copy.copy(self)
        plan.readers = _readers_by_width(module)
        return parallel.PrepareModuleInput._apply(plan, module, device_mesh)

    def _prepare_input_arg(
        self, input: Any, mesh: DeviceMesh, input_layout: Placement | None, desired_layout: Placement | None
    ) -> Any:
        is_float = isinstance(input, Tensor) and input.is_floating_point()
        if is_float and isinstance(input_layout, Shard) and isinstance(desired_layout, Replicate):
            input = _as_dtensor(input, mesh, input_layout)
            for width, layers in self.readers:
                if width == input.shape[-1]:
                    input = gather_for(layers[0], input) if _share_a_cast(layers) else gather(input)
                    return input.to_local() if self.use_local_output else input
        return super()._prepare_input_arg(input, mesh, input_layout, desired_layout)


def _as_dtensor(tensor: Tensor, mesh: DeviceMesh, layout: Placement) -> DTensor:
    return (
        tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [layout], run_check=False)
    )


def scatter_for(layer: Any, output: DTensor, layout: Placement) -> DTensor:
    """Sums a layer's partial output. The gradient of a shard is gathered in FP8 if the layer can take it."""
    if not isinstance(layer, Float8Linear) or not isinstance(layout, Shard):
        return output.redistribute(placements=[layout], async_op=True)
    output = scatter(output, layout.dim % output.dim())
    return layer.cast_gradient(output) if can_gather(layer.recipe.grad_output.tile, output) else output  # type: ignore[return-value]


def gather_for(layer: Any, input: DTensor) -> DTensor:
    """Replicates a layer's input, in FP8 if the layer can take it."""
    if not isinstance(layer, Float8Linear) or not input.placements[0].is_shard():
        return input.redistribute(placements=[Replicate()], async_op=True)
    return gather(layer.cast_input(input) if can_gather(layer.recipe.input.tile, input) else input)


def _readers_by_width(module: nn.Module) -> list[tuple[int, list[nn.Module]]]:
    """For each input width, the submodules with a weight that could apply to it."""
    readers: dict[int, list[nn.Module]] = {}
    for member in module.modules():
        own = [member.weight] if isinstance(member, nn.Linear) else member.parameters(recurse=False)
        for width in {parameter.shape[-1] for parameter in own if parameter.dim()}:
            readers.setdefault(width, []).append(member)
    return list(readers.items())


def _share_a_cast(layers: list[nn.Module]) -> bool:
    first = layers[0]
    return isinstance(first, Float8Linear) and all(
        isinstance(layer, Float8Linear)
        and layer.takes_fp8_operands
        and layer.recipe.input == first.recipe.input
        for layer in layers
    )
