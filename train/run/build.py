"""From a config to a sharded model and its optimizer, for a real run and a dry one alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed.device_mesh import DeviceMesh

import fp8dist

from ..config import Config
from ..errors import UserError
from ..model import LanguageModel, family_of
from ..optimizer import WEIGHT_DTYPES, Optimizer, build_optimizer
from ..parallelize import apply_fsdp, apply_tensor_parallel


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.training.compute_dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, config.training.compute_dtype)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)


def build_model(config: Config, device: str = "meta") -> LanguageModel:
    """Converted to FP8, and not yet sharded or initialised."""
    float8 = config.float8
    with torch.device(device), _default_dtype(WEIGHT_DTYPES[config.optimizer.name]):
        model = family_of(config.model).build(
            config.model.architecture,
            activation_checkpointing=config.training.activation_checkpointing,
            save_swiglu_in_fp8=float8.enabled and float8.save_swiglu,
            head_recipe=float8.recipe if float8.enabled and float8.head else None,
            loss_chunk_tokens=config.training.loss_chunk_tokens,
        )
    if float8.enabled:
        try:
            fp8dist.convert(model, float8.recipe, skip=float8.skip, min_features=float8.min_features)
        except ValueError as error:
            raise UserError(f"float8: {error}") from None
    return model


def distribute(
    model: LanguageModel,
    config: Config,
    mesh: DeviceMesh,
    device: torch.device,
    ranks_per_node: int | None = None,
) -> None:
    """Shards the model. One on the meta device then gets storage, uninitialised."""
    parallelism, dtype = config.parallelism, compute_dtype(config, device)
    if mesh["tp"].size() > 1:
        apply_tensor_parallel(model, mesh["tp"], parallelism.sequence_parallel)
    if config.training.compile:
        model.compile_blocks(is_tensor_parallel=mesh["tp"].size() > 1)
    # On one rank FSDP serves only to compute in another dtype than the weights have.
    if mesh.size() > 1 or dtype != WEIGHT_DTYPES[config.optimizer.name]:
        dp_mesh = mesh["dp_replicate", "dp_shard"] if parallelism.dp_replicate > 1 else mesh["dp_shard"]
        reduce_dtype = getattr(torch, parallelism.reduce_dtype)
        apply_fsdp(model, dp_mesh, dtype, reduce_dtype, parallelism.reshard_after_forward)
        if config.float8.enabled and config.float8.reduce_scatter and mesh["dp_shard"].size() > 1:
            fp8dist.enable_fp8_reduce_scatter(model, ranks_per_node=ranks_per_node)
    if next(model.parameters()).is_meta:
        model.to_empty(device=device)
        model.tie_embeddings()
    model.use_fastest_attention(device)


def optimizer_for(model: LanguageModel, config: Config) -> Optimizer:
    settings = config.optimizer
    return build_optimizer(
        model,
        settings.name,
        lr=settings.lr,
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm or None,
    )
