"""The measurements of the GPU benchmark, most important first."""

import contextlib
import importlib
import math
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity

from fp8dist_train.architecture import Architecture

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

OURS = Setup("fp8dist rowwise", fused=True, lean=True, fp8_head=True)
OURS_WITHOUT_FP8 = Setup(UNCONVERTED, fused=True)
BF16 = Setup(UNCONVERTED, fused=False, optimizer="bf16")
BF16_FP32 = replace(BF16, optimizer="fp32")
PEER = Setup("torchao tensorwise", fused=False, optimizer="bf16")
PEER_FUSED = Setup(PEER.linears, fused=True)
PEER_FP32 = replace(PEER, optimizer="fp32")
PEERS = (PEER, replace(PEER, fp8_head=True), replace(PEER, optimizer="8-bit"), PEER_FUSED)


def _mode(compiled: bool) -> str:
    return "compiled" if compiled else "eager"


def _load(uses_torchao: bool) -> None:
    """torchao changes Inductor for the whole process, so it is imported only where it is used."""
    for module in ("torch._inductor.compile_fx", *["torchao.float8"] * uses_torchao):
        importlib.import_module(module)


@contextlib.contextmanager
def _compiler_for(device: str) -> Iterator[None]:
    # The small mode checks the benchmark, and need not wait for a C++ compiler.
    backend = None if device == "cuda" else "aot_eager"
    with torch.compiler.set_stance(force_backend=backend), torch._dynamo.config.patch(recompile_limit=64):
        yield


def _compiler_settings(contender: str) -> dict[str, Any]:
    """With `fullgraph`, a graph break or too many recompilations is an error, and not a slow contender."""
    # torchao's own tests and torchtitan set this for rowwise, whose scales are otherwise misrounded.
    options = {"emulate_precision_casts": True} if contender == "torchao rowwise" else None
    return {"fullgraph": True, "dynamic": False, "options": options}


def _call(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)


def _clock(device: str) -> Callable[[], float]:
    return gpu_clock if device == "cuda" else time.perf_counter


def time_by_kernel(step: Callable[[], object], device: str) -> dict[str, dict[str, float]]:
    """Longest first. On a CPU, operators stand for kernels."""
    on_gpu = device == "cuda"
    with torch.profiler.profile(
        activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
    ) as run:
        step()
        _clock(device)()
    kernels = {
        event.key: {
            "ms": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3,
            "calls": event.count,
        }
        for event in run.key_averages()
        if event.device_type.name == device.upper() and not event.is_user_annotation
    }
    return dict(sorted(kernels.items(), key=lambda item: -item[1]["ms"]))


@dataclass(frozen=True)
class LinearJob:
    """One linear layer, forward and backward, in bf16. Each shape is tokens, inputs and outputs."""

    section: str
    shapes: tuple[tuple[int, int, int], ...]
    compiled: bool
    contender: str

    def __str__(self) -> str:
        return f"{self.section} {_mode(self.compiled)}: {self.contender}"

    def load(self) -> None:
        _load(self.contender in TORCHAO)

    def warm_up_bytes(self) -> list[float]:
        return [
            8 * (tokens * (inputs + outputs) + inputs * outputs) for tokens, inputs, outputs in self.shapes
        ]

    def warm_up(self, device: str, stage: int) -> None:
        with _compiler_for(device):
            passes = self._passes(device, *self.shapes[stage])
            for _ in range(2):  # delayed scaling has a history only from its second pass
                passes()

    def _passes(self, device: str, tokens: int, inputs: int, outputs: int) -> Callable[[], object]:
        like = {"device": device, "dtype": torch.bfloat16}
        torch.manual_seed(0)
        x, grad = (
            torch.randn(tokens, inputs, **like, requires_grad=True),
            torch.randn(tokens, outputs, **like),
        )
        layer = convert(nn.Sequential(nn.Linear(inputs, outputs, bias=False, **like)), self.contender)[0]
        call = torch.compile(_call, **_compiler_settings(self.contender)) if self.compiled else _call
        return lambda: torch.autograd.grad(call(layer, x), (x, layer.weight), grad)

    def run(self, device: str) -> dict[str, Any]:
        timing = {"clock": _clock(device), "rounds": 3, "round_seconds": 0.04 * (device == "cuda")}
        with _compiler_for(device):
            seconds = [
                best_seconds({"": self._passes(device, *shape)}, **timing)[""] for shape in self.shapes
            ]
        return {
            "kind": self.section,
            "mode": _mode(self.compiled),
            "contender": self.contender,
            "shapes": self.shapes,
            "seconds": seconds,
        }


@dataclass(frozen=True)
class StepJob:
    """A whole training step with a causal mask, clipping and the update. It computes in bf16."""

    model: str
    shape: Architecture
    sequences: int
    seq_len: int
    micro_batches: int
    setup: Setup
    compiled: bool = True
    profile: bool = False

    def __str__(self) -> str:
        return f"step {_mode(self.compiled)} {self.model}: {self.setup}"

    def load(self) -> None:
        _load(self.setup.linears in TORCHAO or self.setup.optimizer != "fp32")

    def _warm_up_shapes(self) -> list[Architecture]:
        """Blocks share their code. The vocabulary comes second, as few processes have room for it at once."""
        one_block = replace(self.shape, n_layers=1)
        shapes = [replace(one_block, vocab_size=256), one_block]
        return shapes if self.compiled or self.setup.fused else shapes[:1]

    def warm_up_bytes(self) -> list[float]:
        tokens, dim, hidden = self.sequences * self.seq_len, self.shape.dim, self.shape.ffn_dim
        block = tokens * (14 * hidden + 30 * dim) + 14 * dim * (3 * hidden + 3 * dim)
        for_each_word = 14 * dim + (2 if self.setup.fused else 6) * tokens
        return [block + shape.vocab_size * for_each_word for shape in self._warm_up_shapes()]

    def warm_up(self, device: str, stage: int) -> None:
        with _compiler_for(device):
            short_step, _ = self._steps(self._warm_up_shapes()[stage], device)
            for _ in range(2):
                short_step().item()

    def _steps(self, shape: Architecture, device: str) -> list[Callable[[], Tensor]]:
        """A step of at most two micro-batches, and the whole one."""
        model = build_model(self.setup, shape, device, self.setup.weights, torch.bfloat16)
        if self.compiled:
            settings = _compiler_settings(self.setup.linears)
            for block in model.blocks:
                block.compile(**settings)
            # The fused head is a kernel already; the plain one gains as much from compiling as the blocks.
            if not self.setup.fused and shape.vocab_size == self.shape.vocab_size:
                model.loss = torch.compile(model.loss, **settings)
        optimizer = build_optimizer(self.setup, model)
        tokens = random_tokens(shape, self.sequences, self.seq_len, device)
        counts = min(self.micro_batches, 2), self.micro_batches
        return [training_step(model, optimizer, tokens, count) for count in counts]

    def run(self, device: str) -> dict[str, Any]:
        with _compiler_for(device):
            return self._measure(device)

    def _measure(self, device: str) -> dict[str, Any]:
        on_gpu, clock = device == "cuda", _clock(device)
        left_by_warm_up = torch.cuda.memory_allocated() if on_gpu else 0
        short_step, step = self._steps(self.shape, device)
        losses = [short_step().item() for _ in range(3)]
        if not all(map(math.isfinite, losses)):
            raise FloatingPointError(f"the loss is not finite: {losses}")

        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        if self.micro_batches == 1:
            seconds = best_seconds({"": step}, clock, rounds=2, round_seconds=0.9 * on_gpu, warm_ups=1)[""]
        else:
            started = clock()
            step()
            seconds = clock() - started
        result = {
            "kind": "step",
            "mode": _mode(self.compiled),
            "model": self.model,
            "setup": str(self.setup),
            "seconds": seconds,
            "tokens_per_second": self.sequences * self.seq_len * self.micro_batches / seconds,
            "peak_bytes": torch.cuda.max_memory_allocated() - left_by_warm_up if on_gpu else None,
            "first_losses": losses,
        }
        if self.profile:
            try:
                kernels = time_by_kernel(short_step, device)
                result["profile"] = {"micro_batches": min(self.micro_batches, 2), "kernels": kernels}
            except Exception:  # the time stands without it
                traceback.print_exc()
        return result


def all_jobs(small: bool, profile: bool = False) -> list[LinearJob | StepJob]:
    batches = {"llama-1b": (8, 2048, 1), "llama-3b": (4, 2048, 1), "qwen2.5-1.5b": (16, 1024, 32)}

    def steps(model: str, *setups: Setup, compiled: bool = True) -> list[StepJob]:
        shape = TINY if small else shipped_shape(model)
        batch = (2, 16, min(batches[model][2], 2)) if small else batches[model]
        return [StepJob(model, shape, *batch, setup, compiled, profile) for setup in setups]

    def linears(compiled: bool, *contenders: str) -> list[LinearJob]:
        llamas = [TINY] if small else [shipped_shape(f"llama-{size}") for size in ("1b", "8b", "70b")]
        shapes = tuple(
            (32 if small else 16384, *features)
            for shape in llamas
            for features in ((shape.dim, shape.dim), (shape.dim, shape.ffn_dim), (shape.ffn_dim, shape.dim))
        )
        return [LinearJob("linear", shapes, compiled, contender) for contender in contenders]

    def squares(compiled: bool, token_counts: tuple[int, ...], *contenders: str) -> list[LinearJob]:
        shapes = tuple(
            (tokens, width, width)
            for tokens in ((32,) if small else token_counts)
            for width in ((16, 32) if small else (512, 1024, 2048, 4096, 8192))
        )
        return [LinearJob("square", shapes, compiled, contender) for contender in (UNCONVERTED, *contenders)]

    # torchao's optimizers make a compiled call for each parameter, so PyTorch's may be the faster.
    fp32_with_head = replace(PEER_FP32, fp8_head=True)
    shared_recipes = ("fp8dist tensorwise", "fp8dist rowwise")
    our_recipes = [name for name in FP8DIST if name not in shared_recipes]
    other_recipes = [replace(OURS, linears=name) for name in FP8DIST if name != OURS.linears]
    return [
        *steps("llama-1b", OURS, *PEERS, PEER_FP32, fp32_with_head, BF16, BF16_FP32),
        *linears(False, *TORCHAO, *shared_recipes),
        *linears(True, *TORCHAO, *shared_recipes),
        *steps("qwen2.5-1.5b", OURS),
        # The largest is the last of the first 24, when the other processes have left the GPU.
        *steps("llama-3b", OURS, *PEERS[1:], BF16, fp32_with_head),
        *linears(False, UNCONVERTED),
        *steps("llama-1b", OURS_WITHOUT_FP8),
        *steps("llama-1b", replace(PEER, linears=OURS.linears), replace(PEER, linears="torchao rowwise")),
        *steps("llama-1b", replace(OURS, lean=False), replace(OURS, fp8_head=False), *other_recipes),
        *steps("llama-1b", OURS, PEER, BF16, compiled=False),
        *linears(False, *our_recipes),
        *linears(True, UNCONVERTED, *our_recipes),
        *squares(False, (1024, 4096, 16384), *FP8DIST),
        *squares(True, (16384,), OURS.linears),
        *steps("qwen2.5-1.5b", PEER, replace(PEER, fp8_head=True)),
        *steps("llama-3b", OURS_WITHOUT_FP8, PEER, PEER_FP32, BF16_FP32),
    ]
