"""Lays a model out over a mesh: tensor parallel inside, FSDP2 outside."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor

from .model import LanguageModel


def apply_tensor_parallel(model: LanguageModel, mesh: DeviceMesh, sequence_parallel: bool = True) -> None:
    stream = Shard(1) if sequence_parallel else Replicate()
    for layer, placement in model.plan_tensor_parallel(stream).items():
        is_table = layer in (model.embedding, model.head)
        _distribute(layer, mesh, placement, source_rank=None if is_table else 0)
    model.tie_embeddings()


def _distribute(module: nn.Module, mesh: DeviceMesh, placement: Placement, source_rank: int | None) -> None:
    for name, whole in list(module.named_parameters(recurse=False)):
        split = distribute_tensor(whole, mesh, [placement], src_data_rank=source_rank)
        module.register_parameter(name, nn.Parameter(split, whole.requires_grad))


def apply_fsdp(
    model: LanguageModel,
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
