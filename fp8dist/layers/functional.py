"""The layer's operations on plain tensors and DTensors. Each is a single node to Dynamo."""

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._torch.dtensors import (
    from_local,
    local_parameter,
    map_local,
    partial_where_sharded,
    placed,
    summed,
    to_local,
    waited,
)
from .._torch.internals import is_being_traced
from ..cast.opaque import graph_node
from ..tensor import Float8Tensor
from .autograd import CastGradient, CastInput, LinearProducts
from .caster import Caster
from .passes import Linear, compute_dtype


@graph_node
def linear(input: Tensor, layer: Linear) -> Tensor:
    weight = layer.weight
    if isinstance(weight, DTensor) and isinstance(input, DTensor):
        return _sharded_linear(input, weight, layer)
    if isinstance(weight, DTensor) or isinstance(input, DTensor):
        raise TypeError(
            f"input and weight must both be DTensors or neither, got {type(input).__name__} and "
            f"{type(weight).__name__}. Under FSDP, call the module that was passed to fully_shard."
        )
    return _local_linear(waited(input), layer)


@graph_node
def cast_input(input: Tensor, caster: Caster) -> Tensor:
    def cast(local: Tensor) -> Tensor:
        if isinstance(local, Float8Tensor):
            return local
        return CastInput.apply(local, caster, compute_dtype(local.dtype, local.device))

    return map_local(input, cast)


@graph_node
def cast_gradient(output: Tensor, bias: Tensor | None, caster: Caster) -> Tensor:
    if not isinstance(output, DTensor):
        if isinstance(bias, DTensor):
            raise TypeError("under a plan, cast_gradient on a layer with a bias needs use_local_output=False")
        if is_being_traced(output) and not LinearProducts.produced(output):
            # A graph of plain tensors cannot hand back an FP8 gradient. The layer will make the same cast.
            return output
        return CastGradient.apply(waited(output), bias, caster)
    output = summed(output)
    if isinstance(bias, DTensor):
        columns = [placement.is_shard(output.dim() - 1) for placement in output.placements]
        bias = placed(bias, [Shard(0) if is_sharded else Replicate() for is_sharded in columns])
        partial = partial_where_sharded(output.placements)
        bias = local_parameter(bias, [Shard(0) if c else p for c, p in zip(columns, partial, strict=True)])
    return map_local(output, lambda local: CastGradient.apply(local, bias, caster))


def _local_linear(input: Tensor, layer: Linear) -> Tensor:
    layer.check(input.shape, input.dtype, input.device)
    return LinearProducts.apply(input, layer.weight, layer.bias, layer)


def _sharded_linear(input: DTensor, weight: DTensor, layer: Linear) -> DTensor:
    """Each rank multiplies its own shards, with scales of their own: nothing here crosses ranks."""
    last = input.dim() - 1
    layouts = [_layout(w, x, last) for w, x in zip(weight.placements, input.placements, strict=True)]
    needed, input_grad, output_placements, weight_grad, bias_grad = zip(*layouts, strict=True)
    mesh = weight.device_mesh
    # A partial output is summed over ranks, so only one of them adds the bias.
    adds_bias = all(mesh.get_local_rank(d) == 0 for d, p in enumerate(output_placements) if p.is_partial())
    local_input = to_local(placed(input, needed), input_grad)
    bias = None if layer.bias is None else local_parameter(layer.bias, bias_grad)
    shard = layer._replace(weight=local_parameter(weight, weight_grad), bias=bias, adds_bias=adds_bias)
    output = _local_linear(local_input, shard)
    return from_local(output, mesh, output_placements, (*input.shape[:-1], weight.shape[0]))


def _layout(weight: Placement, input: Placement, last: int) -> tuple[Placement, ...]:
    """Along one mesh axis: the input, its gradient, the output, the weight's and the bias's gradient."""
    if weight == Shard(0):
        return Replicate(), Partial(), Shard(last), weight, Shard(0)
    if weight == Shard(1):
        return Shard(last), Shard(last), Partial(), weight, Replicate()
    if not weight.is_replicate():
        raise NotImplementedError(
            f"Float8Linear takes Shard(0), Shard(1) and Replicate weights, got {weight}"
        )
    if input.is_shard() and not input.is_shard(last):
        return input, input, input, Partial(), Partial()
    return (Replicate(),) * 5
