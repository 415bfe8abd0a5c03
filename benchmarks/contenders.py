"""Builds what the benchmarks compare, from names such as "torchao tensorwise" or "fp8dist rowwise"."""

import dataclasses
import tomllib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

import fp8dist
from fp8dist_train.architecture import Architecture
from fp8dist_train.model import Llama

from .plain_llama import PlainLlama

UNCONVERTED = "no fp8"
TORCHAO = ["torchao tensorwise", "torchao rowwise"]
FP8DIST = [f"fp8dist {recipe}" for recipe in fp8dist.RECIPES]

TINY = Architecture(dim=64, n_layers=1, n_heads=4, n_kv_heads=2, ffn_dim=128, vocab_size=256)


def shipped_shape(name: str) -> Architecture:
    model = tomllib.loads((Path(__file__).parents[1] / "configs" / f"{name}.toml").read_text())["model"]
    model.pop("rope_scaling", None)  # it costs nothing
    return Architecture(**model)


def convert(module: nn.Module, contender: str, *, sharded: bool = False) -> nn.Module:
    """Converts the `nn.Linear` layers."""
    if contender == UNCONVERTED:
        return module
    library, recipe = contender.split()
    if library == "fp8dist":
        return fp8dist.convert(module, recipe)
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(
        Float8LinearConfig.from_recipe_name(recipe),
        emulate=next(module.parameters()).is_cpu,
        enable_fsdp_float8_all_gather=sharded and recipe == "tensorwise",
    )
    return convert_to_float8_training(module, config=config)


@dataclasses.dataclass(frozen=True)
class Setup:
    """One way to train a Llama on one device."""

    linears: str
    fused: bool
    """The trainer's Llama with fp8dist.AdamW, in place of the plain Llama."""
    lean: bool = False
    """With float8.save_swiglu, as in the shipped configs."""
    fp8_head: bool = False
    """In the plain model, the head is converted like any other layer."""
    optimizer: Literal["fp32", "bf16", "8-bit"] = "fp32"
    """The plain model's: PyTorch's fused AdamW on fp32 weights, or one of torchao's, which round bf16 weights
    stochastically and keep their state in bf16 or in 8 bits."""

    @property
    def weights(self) -> torch.dtype:
        return torch.bfloat16 if self.fused or self.optimizer != "fp32" else torch.float32

    def __str__(self) -> str:
        model = "fused model" if self.fused else f"plain model, {self.optimizer} AdamW"
        return f"{self.linears}, {model}" + ", lean" * self.lean + ", FP8 head" * self.fp8_head


def build_model(
    setup: Setup,
    shape: Architecture,
    device: str,
    weights: torch.dtype,
    compute: torch.dtype,
    sharded: bool = False,
) -> "Llama | PlainLlama":
    torch.manual_seed(0)
    with torch.device(device):
        if setup.fused:
            head_recipe = setup.linears.split()[1] if setup.fp8_head else None
            model: Llama | PlainLlama = Llama(shape, save_swiglu_in_fp8=setup.lean, head_recipe=head_recipe)
        else:
            model = PlainLlama(shape, compute)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.02)
    model.to(weights).use_fastest_attention(torch.device(device))
    convert(model if setup.fused or setup.fp8_head else model.blocks, setup.linears, sharded=sharded)
    return model


def build_optimizer(setup: Setup, model: nn.Module) -> torch.optim.Optimizer:
    if setup.fused:
        return fp8dist.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)
    if setup.optimizer == "fp32":
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=not next(model.parameters()).is_meta)
    else:
        from torchao.optim import AdamW8bit, _AdamW

        kind = _AdamW if setup.optimizer == "bf16" else AdamW8bit
        optimizer = kind(model.parameters(), lr=1e-4, bf16_stochastic_round=True)

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=next(model.parameters()).is_cuda)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def training_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor, micro_batches: int = 1
) -> Callable[[], Tensor]:
    """Forward and backward over `tokens`, `micro_batches` times, then clipping and the update."""
    needs_autocast = isinstance(model, PlainLlama) and model.compute_dtype != model.head.weight.dtype
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def loss_of(_: object) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16) if needs_autocast else nullcontext():
            return model(inputs, targets)

    def step() -> Tensor:
        # On a model with no fp8dist layer this is the ordinary accumulation loop.
        loss = fp8dist.accumulate_gradients(model, range(micro_batches), loss_of)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def random_tokens(shape: Architecture, sequences: int, seq_len: int, device: str) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(shape.vocab_size, (sequences, seq_len + 1), generator=generator).to(device)
