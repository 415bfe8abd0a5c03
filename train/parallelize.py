"""Lays a Llama out over a mesh: tensor parallel inside, FSDP2 outside."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle, SequenceParallel, parallelize_module

import fp8dist

from .model import Llama


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, sequence_parallel: bool = True) -> None:
    residual = Shard(1) if sequence_parallel else Replicate()
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            if sequence_parallel:
                parallelize_module(module, mesh, SequenceParallel())
            else:
                distribute_module(module, mesh)
    for block in model.blocks:
        plan: dict[str, ParallelStyle] = {
            "attention.qkv": fp8dist.ColwiseParallel(input_layouts=residual),
            "attention.out": fp8dist.RowwiseParallel(output_layouts=residual, use_local_output=False),
            "feed_forward.gate_up": fp8dist.ColwiseParallel(input_layouts=residual),
            "feed_forward.down": fp8dist.RowwiseParallel(output_layouts=residual, use_local_output=False),
        }
        parallelize_module(block, mesh, plan)
    for table in (model.embedding, model.head):
        table.weight = nn.Parameter(distribute_tensor(table.weight, mesh, [Shard(0)], src_data_rank=None))
    model.embedding.output_layout = residual
    model.tie_embeddings()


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
