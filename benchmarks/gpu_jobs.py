"""The measurements of the GPU benchmark, most important first."""

import gc
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from train.architecture import Architecture

from .contenders import (
    FP8DIST,
    TINY,
    TORCHAO,
    UNCONVERTED,
    Setup,
    build_model,
    build_optimizer,
    convert,
    random_tokens,
    shipped_shape,
    training_step,
)
from .measuring import best_seconds, gpu_clock

BF16 = Setup(UNCONVERTED, fused=False)
PEER = Setup("torchao tensorwise", fused=False)
OURS = Setup("fp8dist rowwise", fused=True, lean=True)
OURS_WITHOUT_FP8 = Setup(UNCONVERTED, fused=True)
OURS_VARIED = (replace(OURS, lean=False), replace(OURS, fp8_head=True))


def _start_afresh(device: str) -> None:
    torch.compiler.reset()
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _mode(compiled: bool) -> str:
    return "compiled" if compiled else "eager"


def _compile(module: nn.Module, contender: str, device: str) -> None:
    # torchao's own tests and torchtitan set this for rowwise, whose scales are otherwise misrounded.
    options = {"emulate_precision_casts": True} if contender == "torchao rowwise" else None
    if device == "cuda":
        module.compile(dynamic=False, options=options)
    else:  # the small mode checks the benchmark, and need not wait for a C++ compiler
        module.compile(dynamic=False, backend="aot_eager")


@dataclass(frozen=True)
class LinearJob:
    """One linear layer, forward and backward, in bf16."""

    section: str
    tokens: int
    inputs: int
    outputs: int
    compiled: bool
    contenders: tuple[str, ...]

    def __str__(self) -> str:
        shape = f"{self.tokens} x {self.inputs} x {self.outputs}"
        return f"{self.section} {_mode(self.compiled)} {shape}: {', '.join(self.contenders)}"

    def run(self, device: str) -> dict[str, Any]:
        _start_afresh(device)
        like = {"device": device, "dtype": torch.bfloat16}
        x = torch.randn(self.tokens, self.inputs, **like, requires_grad=True)
        grad = torch.randn(self.tokens, self.outputs, **like)

        def passes(contender: str) -> Any:
            layer = convert(
                nn.Sequential(nn.Linear(self.inputs, self.outputs, bias=False, **like)), contender
            )[0]
            if self.compiled:
                _compile(layer, contender, device)
            return lambda: torch.autograd.grad(layer(x), (x, layer.weight), grad)

        functions = {contender: passes(contender) for contender in self.contenders}
        clock, round_seconds = (gpu_clock, 0.04) if device == "cuda" else (time.perf_counter, 0)
        return {
            "kind": self.section,
            "mode": _mode(self.compiled),
            "shape": [self.tokens, self.inputs, self.outputs],
            "seconds": best_seconds(functions, clock, rounds=3, round_seconds=round_seconds),
        }


@dataclass(frozen=True)
class StepJob:
    """A whole training step with a causal mask. Plain models keep fp32 weights under bf16 autocast."""

    model: str
    shape: Architecture
    sequences: int
    seq_len: int
    micro_batches: int
    setup: Setup
    compiled: bool = True

    def __str__(self) -> str:
        return f"step {_mode(self.compiled)} {self.model}: {self.setup}"

    def run(self, device: str) -> dict[str, Any]:
        _start_afresh(device)
        weights = torch.bfloat16 if self.setup.fused else torch.float32
        model = build_model(self.setup, self.shape, device, weights, torch.bfloat16)
        if self.compiled:
            # The fused head is a kernel already; the plain one gains as much from compiling as the blocks.
            for module in [*model.blocks] + ([] if self.setup.fused else [model.head]):
                _compile(module, self.setup.linears, device)
        optimizer = build_optimizer(self.setup, model)
        tokens = random_tokens(self.shape, self.sequences, self.seq_len, device)
        warm_up = training_step(model, optimizer, tokens, min(self.micro_batches, 2))
        losses = [warm_up().item() for _ in range(3)]
        if not all(map(math.isfinite, losses)):
            raise FloatingPointError(f"the loss is not finite: {losses}")

        step, on_gpu = training_step(model, optimizer, tokens, self.micro_batches), device == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = best_seconds(
            {"step": step},
            gpu_clock if on_gpu else time.perf_counter,
            rounds=3 if self.micro_batches == 1 else 1,
            round_seconds=0.6 if on_gpu else 0,
            warm_ups=1,
        )["step"]
        return {
            "kind": "step",
            "mode": _mode(self.compiled),
            "model": self.model,
            "setup": str(self.setup),
            "seconds": seconds,
            "tokens_per_second": self.sequences * self.seq_len * self.micro_batches / seconds,
            "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
            "first_losses": losses,
        }


def all_jobs(small: bool) -> list[LinearJob | StepJob]:
    batches = {"llama-1b": (8, 2048, 1), "llama-3b": (4, 2048, 1), "qwen2.5-1.5b": (16, 1024, 32)}

    def steps(model: str, *setups: Setup, compiled: bool = True) -> list[StepJob]:
        if small:
            batch = (2, 16, min(batches[model][2], 2))
            return [StepJob(model, TINY, *batch, setup, compiled) for setup in setups]
        return [StepJob(model, shipped_shape(model), *batches[model], setup, compiled) for setup in setups]

    def linears(compiled: bool, *contenders: str) -> list[LinearJob]:
        llamas = [TINY] if small else [shipped_shape(f"llama-{size}") for size in ("1b", "8b", "70b")]
        return [
            LinearJob("linear", 32 if small else 16384, inputs, outputs, compiled, contenders)
            for shape in llamas
            for inputs, outputs in (
                (shape.dim, shape.dim),
                (shape.dim, shape.ffn_dim),
                (shape.ffn_dim, shape.dim),
            )
        ]

    def squares(compiled: bool, token_counts: tuple[int, ...], *contenders: str) -> list[LinearJob]:
        return [
            LinearJob("square", tokens, width, width, compiled, (UNCONVERTED, *contenders))
            for tokens in ((32,) if small else token_counts)
            for width in ((16, 32) if small else (512, 1024, 2048, 4096, 8192))
        ]

    shared_recipes = ("fp8dist tensorwise", "fp8dist rowwise")
    other_recipes = [replace(OURS, linears=name) for name in FP8DIST if name != OURS.linears]
    return [
        *steps("llama-1b", OURS, PEER, BF16, OURS_WITHOUT_FP8),
        *linears(False, UNCONVERTED, *TORCHAO, *FP8DIST),
        *squares(False, (1024, 4096, 16384), *FP8DIST),
        *steps("qwen2.5-1.5b", OURS),
        *steps("llama-3b", OURS, PEER, BF16),
        *linears(True, UNCONVERTED, *TORCHAO, *shared_recipes),
        *steps("llama-1b", OURS, PEER, BF16, compiled=False),
        *steps("llama-1b", *other_recipes, *OURS_VARIED),
        *linears(True, *(name for name in FP8DIST if name not in shared_recipes)),
        *squares(True, (16384,), OURS.linears),
        *steps("llama-1b", Setup("torchao tensorwise", fused=True), Setup("fp8dist rowwise", fused=False)),
        *steps("llama-1b", Setup("torchao rowwise", fused=False)),
        *steps("llama-3b", OURS_WITHOUT_FP8),
    ]
