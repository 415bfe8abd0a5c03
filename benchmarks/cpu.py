"""CPU time, on one thread, of an emulated step, of set-up on many layers, and of frozen inference.

python -m benchmarks.cpu [--only step|layers|inference] [--small]
"""

import argparse
import dataclasses
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp8dist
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
    training_step,
)
from .measuring import best_seconds, environment, print_table

# A shape, sequences and their length.
_STEPS = {
    "small": (Architecture(dim=128, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=256), 2, 64),
    "large": (Architecture(dim=1024, n_layers=1, n_heads=16, n_kv_heads=4, vocab_size=256), 4, 256),
}


def time_steps(small: bool) -> None:
    """The same plain model and PyTorch's AdamW for all, so that only the linear layers differ."""
    rows = []
    for size, (shape, sequences, seq_len) in ({"tiny": (TINY, 2, 16)} if small else _STEPS).items():
        steps = {}
        for name in (UNCONVERTED, *TORCHAO, "fp8dist tensorwise", "fp8dist rowwise"):
            setup = Setup(name, fused=False)
            model = build_model(setup, shape, "cpu", torch.float32, torch.float32)
            tokens = random_tokens(shape, sequences, seq_len, "cpu")
            steps[name] = training_step(model, build_optimizer(setup, model), tokens)
        seconds = best_seconds(steps, rounds=1 if small else 7, round_seconds=0 if small else 0.1)
        for recipe in ("tensorwise", "rowwise"):
            plain = seconds[UNCONVERTED]
            theirs, ours = (seconds[f"{library} {recipe}"] - plain for library in ("torchao", "fp8dist"))
            rows.append([size, recipe, plain * 1e3, theirs * 1e3, ours * 1e3, ours / theirs])
    print_table(["step", "recipe", "fp32, ms", "torchao adds, ms", "fp8dist adds, ms", "share"], rows)


def _scale_refresh(model: nn.Sequential, name: str) -> Callable[[], None]:
    """Shards `model` over the fake ranks, and returns what computes all its weights' scales."""
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if name.startswith("torchao"):
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        return lambda: precompute_float8_dynamic_scale_for_fsdp(model)
    with torch.no_grad():
        model(torch.zeros(1, 128))
    state = model[0].weight_state
    return lambda: state.root.measure_for(state, torch.zeros(1))


def time_many_layers(small: bool) -> None:
    count, rows = 4 if small else 1000, []
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    for name in ("torchao tensorwise", *FP8DIST):
        conversions = []
        for _ in range(3):
            model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(count)))
            start = time.process_time()
            convert(model, name, sharded=True)
            conversions.append(time.process_time() - start)
        refresh = best_seconds({name: _scale_refresh(model, name)})[name]
        rows.append([name, min(conversions) * 1e3, refresh * 1e3])
    dist.destroy_process_group()
    print_table([f"{count} layers of 128 x 128, rank 0 of 8", "convert, ms", "scale refresh, ms"], rows)


def time_inference(small: bool) -> None:
    shape, rows = TINY if small else dataclasses.replace(_STEPS["large"][0], n_layers=2), []
    for seq_len in (1, 16 if small else 512):
        tokens = random_tokens(shape, 1, seq_len, "cpu")[:, 1:]
        models = {
            label: build_model(Setup(name, fused=False), shape, "cpu", torch.float32, torch.float32).eval()
            for label, name in (
                ("fp32", UNCONVERTED),
                ("converted", "fp8dist rowwise"),
                ("frozen", "fp8dist rowwise"),
                ("frozen, static scales", "fp8dist rowwise"),
            )
        }
        fp8dist.freeze(models["frozen"])
        fp8dist.freeze(models["frozen, static scales"], [(tokens, tokens)])
        with torch.inference_mode():
            seconds = best_seconds(
                {label: lambda m=model, t=tokens: m(t, t) for label, model in models.items()}
            )
        rows.append([seq_len, *(each * 1e3 for each in seconds.values())])
    print_table(["tokens", *(f"{label}, ms" for label in models)], rows)


def main() -> None:
    sections = {"step": time_steps, "layers": time_many_layers, "inference": time_inference}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the benchmark")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(environment(), end="\n\n")
    for name in [args.only] if args.only else sections:
        sections[name](args.small)


if __name__ == "__main__":
    main()
