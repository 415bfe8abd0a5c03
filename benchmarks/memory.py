"""Bytes of state, bytes saved for backward and bytes moved, beside torchao's. Exact, and needs no GPU.

python -m benchmarks.memory [--model llama-1b]
"""

import argparse
import dataclasses
from collections import Counter

import torch

from fp8dist_train.architecture import Architecture

from .contenders import (
    FP8DIST,
    TORCHAO,
    UNCONVERTED,
    Setup,
    build_model,
    build_optimizer,
    random_tokens,
    shipped_shape,
)
from .counting import AsOnCuda, Traffic, held_bytes, saved_for_backward
from .measuring import print_table

PEER = Setup("torchao tensorwise", fused=False, optimizer="bf16")
STATE_SETUPS = [
    *(dataclasses.replace(PEER, optimizer=name) for name in ("fp32", "bf16", "8-bit")),
    *(Setup("fp8dist rowwise", fused=False, optimizer=name) for name in ("fp32", "8-bit")),
    Setup("fp8dist rowwise", fused=True),
]
SETUPS = [
    *(
        dataclasses.replace(PEER, linears=name)
        for name in (UNCONVERTED, *TORCHAO, "fp8dist tensorwise", "fp8dist rowwise")
    ),
    Setup(PEER.linears, fused=True),
    *(Setup(name, fused=True) for name in (UNCONVERTED, *FP8DIST)),
    Setup("fp8dist rowwise", fused=True, lean=True),
]


def _meta_model(setup: Setup, shape: Architecture, weights: torch.dtype = torch.bfloat16) -> torch.nn.Module:
    return build_model(setup, shape, "meta", weights, weights)


def _forward(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    with AsOnCuda():
        return model(tokens[:, :-1], tokens[:, 1:])


def state_bytes_per_parameter(setup: Setup, shape: Architecture) -> float:
    """Weights, gradients and optimizer state after a step."""
    model = _meta_model(setup, shape, setup.weights)
    optimizer = build_optimizer(setup, model)
    _forward(model, random_tokens(shape, 1, 128, "meta")).backward()
    with torch.compiler.set_stance("force_eager"):  # torchao's optimizers compile themselves
        optimizer.step()
    tensors = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    return held_bytes([*tensors, *model.buffers()]) / sum(p.numel() for p in model.parameters())


def saved_bytes_per_block(setup: Setup, shape: Architecture, tokens: torch.Tensor) -> int:
    """What a second block adds to all that a model saves, its parameters apart."""

    def saved(n_layers: int) -> int:
        model = _meta_model(setup, dataclasses.replace(shape, n_layers=n_layers))
        return held_bytes(saved_for_backward(lambda: _forward(model, tokens)), apart_from=model.parameters())

    return saved(2) - saved(1)


def step_traffic(setup: Setup, shape: Architecture, tokens: torch.Tensor) -> Counter[str]:
    """Of the second step. The plain model's update counts as one pass over bf16 weights and state."""
    model = _meta_model(setup, shape)
    optimizer = build_optimizer(setup, model)
    for _ in range(2):
        with Traffic() as traffic:
            _forward(model, tokens).backward()
            if setup.fused:
                optimizer.step()
            else:
                _fused_torch_update(model)
        optimizer.zero_grad()
    return traffic.bytes


@torch.no_grad()
def _fused_torch_update(model: torch.nn.Module) -> None:
    """The operators of clip_grad_norm_ and AdamW(fused=True) on CUDA; both refuse the meta device."""
    weights = list(model.parameters())
    grads = [weight.grad for weight in weights]
    torch._foreach_mul_(grads, torch.stack(torch._foreach_norm(grads)).norm())
    means, squares = ([torch.empty_like(weight) for weight in weights] for _ in range(2))
    steps = [weight.new_empty((), dtype=torch.float32) for weight in weights]
    settings = {"lr": 1e-4, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    torch._fused_adamw_(weights, grads, means, squares, [], steps, **settings, amsgrad=False, maximize=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-1b", help="a file name in configs/, without .toml")
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--operators", action="store_true", help="list where the bytes are moved")
    args = parser.parse_args()
    shape = shipped_shape(args.model)
    tokens = random_tokens(shape, args.sequences, args.seq_len, "meta")
    saved = {setup: saved_bytes_per_block(setup, shape, tokens) for setup in SETUPS}
    moved = {setup: step_traffic(setup, shape, tokens) for setup in SETUPS}
    print_table(
        ["set-up", "weights, gradients and optimizer state, bytes a parameter"],
        [[setup, state_bytes_per_parameter(setup, shape)] for setup in STATE_SETUPS],
    )
    print_table(
        ["eager", "saved by a block, MB", "share", "moved in a step, GB", "share"],
        [
            [
                setup,
                round(saved[setup] / 1e6),
                saved[setup] / saved[PEER],
                round(moved[setup].total() / 1e9),
                moved[setup].total() / moved[PEER].total(),
            ]
            for setup in SETUPS
        ],
    )
    print(f"Shares are of: {PEER}.")
    print(
        "torchao is meant to be compiled, and then saves and moves far less: see benchmarks.compiled_traffic."
    )
    for setup in SETUPS if args.operators else ():
        largest = ", ".join(f"{name} {count / 1e9:.1f}" for name, count in moved[setup].most_common(12))
        print(f"{setup}, GB: {largest}")


if __name__ == "__main__":
    main()
