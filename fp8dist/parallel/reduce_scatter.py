"""FSDP2's gradient reduce-scatter at one byte an element: cast, exchange, and sum in fp32."""

import os
import socket
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .._torch.collectives import premultiplier
from .._torch.fsdp import ShardedParameter, sharded_parameters
from .gradient_message import GradientMessage

Model = TypeVar("Model", bound=nn.Module)

# Rounding errors do not average out over fewer elements than this, and such gradients cost few bytes.
_FEWEST_IN_FP8 = 1024


def enable_fp8_reduce_scatter(model: Model, ranks_per_node: int | None = None) -> Model:
    """Makes every FSDP module in `model` send its gradients in FP8. Call it on every rank.

    Gradients are summed within each node before they cross to another. Nodes are found from torchrun
    or the host name, unless `ranks_per_node` says how many consecutive ranks each has.
    """
    if ranks_per_node is not None and ranks_per_node < 1:
        raise ValueError(f"ranks_per_node must be at least 1, got {ranks_per_node}")
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not units:
        raise ValueError("the model has no FSDP module: call enable_fp8_reduce_scatter after fully_shard")
    node_sizes: dict[dist.ProcessGroup, int] = {}
    for unit in units:
        parameters = sharded_parameters(unit)
        group = parameters[0].shard_group if parameters else None
        if group is None or group.size() == 1:
            continue
        if group not in node_sizes:
            device = parameters[0].parameter.device_mesh.device_type
            node_sizes[group] = _node_size(_nodes(group, device, ranks_per_node))
        unit.set_custom_reduce_scatter(Float8ReduceScatter(parameters, node_sizes[group]))  # type: ignore[arg-type]
    return model


class Float8ReduceScatter:
    """The object that `set_custom_reduce_scatter` takes, for one FSDP module."""

    def __init__(self, parameters: list[ShardedParameter], node_size: int) -> None:
        self.parameters, self.node_size = parameters, node_size

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        world, rank = group.size(), group.rank()
        shards = [
            (
                p.padded_shard_shape.numel(),
                p.parameter.dim() > 1 and p.gathered_shape.numel() >= _FEWEST_IN_FP8,
            )
            for p in self.parameters
            if p.parameter.requires_grad
        ]
        if sum(size for size, _ in shards) != output_tensor.numel():
            # Some parameter got no gradient, and FSDP does not say which. Without the boundaries,
            # a small gradient could share a block with a large one.
            shards = [(output_tensor.numel(), False)]
        message = GradientMessage(shards, input_tensor)
        factor = _factor(op, world)
        gradients, peers = input_tensor.view(world, -1), range(world)
        if 1 < self.node_size < world:
            # Within the node, each rank sums the shards of the ranks at its position in every node.
            position = rank % self.node_size
            gradients = message.reduce(
                gradients, group, range(rank - position, rank - position + self.node_size)
            )
            peers = range(position, world, self.node_size)
        message.reduce(gradients, group, peers, factor, out=output_tensor.view(1, -1))


def _factor(op: Any, world: int) -> float:
    if op == dist.ReduceOp.SUM:
        return 1.0
    if op == dist.ReduceOp.AVG:
        return 1 / world
    if op == dist.ReduceOp.PREMUL_SUM:
        return premultiplier(op)
    raise NotImplementedError(f"the FP8 reduce-scatter takes SUM, AVG and PREMUL_SUM, got {op}")


def _nodes(group: dist.ProcessGroup, device: str, ranks_per_node: int | None) -> list[int]:
    """A number for each rank's node."""
    if ranks_per_node is not None:
        return [rank // ranks_per_node for rank in dist.get_process_group_ranks(group)]
    name = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
    own = torch.tensor([zlib.crc32(name.encode())], device=device)
    nodes = [torch.zeros_like(own) for _ in range(group.size())]
    dist.all_gather(nodes, own, group)
    return torch.cat(nodes).tolist()


def _node_size(nodes: list[int]) -> int:
    """How many consecutive ranks each node has; 1, for a single exchange, if they are not all alike."""
    size = nodes.count(nodes[0])
    runs = [nodes[start : start + size] for start in range(0, len(nodes), size)]
    return size if all(run == [run[0]] * size for run in runs) else 1
