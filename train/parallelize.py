"""Lays a Llama out over a mesh: tensor parallel inside, FSDP2 outside."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor

from .model import Block, Llama


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, sequence_parallel: bool = True) -> None:
    """Splits the weights. The blocks gather and sum by themselves, in the residual stream's layout."""
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            _distribute(module, mesh, Replicate())
    for block in cast(Iterable[Block], model.blocks):
        for layer in (block.attention.qkv, block.feed_forward.gate_up):
            _distribute(layer, mesh, Shard(0))
        for layer in (block.attention.out, block.feed_forward.down):
            _distribute(layer, mesh, Shard(1))
    for table in (model.embedding, model.head):
        _distribute(table, mesh, Shard(0), source_rank=None)
    model.embedding.output_layout = Shard(1) if sequence_parallel else Replicate()
    model.tie_embeddings()


def _distribute(
    module: nn.Module, mesh: DeviceMesh, placement: Placement, source_rank: int | None = 0
) -> None:
    for name, whole in list(module.named_parameters(recurse=False)):
        split = distribute_tensor(whole, mesh, [placement], src_data_rank=source_rank)
        module.register_parameter(name, nn.Parameter(split, whole.requires_grad))


def apply_fsdp(
    model: Llama,
    mesh: DeviceMesh,
    compute_dtype: torch.dtype,
    reduce_dtype: torch.dtype = torch.float32,
    reshard_after_forward: bool = True,
) -> None:
    policy = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=reduce_dtype)
    units = [*model.blocks] if model.shape.tie_embeddings else [model.embedding, *model.blocks]
    for unit in units:
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard_after_forward)
    # Backward begins with what is left, the head, so freeing it would only gather it again at once.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
