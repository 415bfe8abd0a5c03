"""What one compiled block moves and saves on an H100, counted in Inductor's CUDA code with no GPU.

    python -m benchmarks.compiled_traffic [--shape NAME ...] [--list] [--keep DIR] [SETUP ...]

A set-up is MODEL:LINEARS. MODEL is plain (PyTorch's layers), fused (the trainer's) or lean (the same with
float8.save_swiglu). LINEARS is bf16, torchao-RECIPE, or a recipe of fp8dist.

Each launch counts every buffer that it reads or writes once, in a forward and a backward pass over
8 x 2,048 tokens. Matrix products and attention are left out, and caches are ignored.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch._inductor import config

from fp8dist_train.architecture import Architecture

from .contenders import UNCONVERTED, Setup, build_model, random_tokens, shipped_shape
from .launches import Launch, launches
from .measuring import print_table
from .offline_inductor import Compiled, compile_for_h100

PEER = "plain:torchao-tensorwise"
SHAPES = {
    **{size: shipped_shape(f"llama-{size}") for size in ("1b", "3b", "8b", "70b")},
    "qwen2.5-1.5b": shipped_shape("qwen2.5-1.5b"),
    # As many kv heads as heads, and a narrow feed-forward layer: attention's share is at its largest.
    "multi-head": Architecture(dim=2560, n_heads=20, ffn_dim=3840),
}
SEQUENCES, LENGTH = 8, 2048


class Count(NamedTuple):
    compiled: Compiled
    launches: list[Launch]

    @property
    def moved(self) -> int:
        return sum(launch.bytes for launch in self.launches)

    @property
    def saved(self) -> int:
        return self.compiled.saved_bytes


def parse_setup(name: str) -> Setup:
    model, _, linears = name.partition(":")
    if model not in ("plain", "fused", "lean") or not linears:
        raise ValueError(f"expected plain:LINEARS, fused:LINEARS or lean:LINEARS, got {name!r}")
    if linears == "bf16":
        linears = UNCONVERTED
    else:
        linears = linears.replace("-", " ") if linears.startswith("torchao-") else f"fp8dist {linears}"
    return Setup(linears, fused=model != "plain", lean=model == "lean")


@functools.cache
def count(setup: str, shape: str) -> Count:
    sizes = dataclasses.replace(SHAPES[shape], n_layers=1, vocab_size=256)
    model = build_model(parse_setup(setup), sizes, "meta", torch.bfloat16, torch.bfloat16)
    tokens = random_tokens(sizes, SEQUENCES, LENGTH - 1, "meta")
    # torchao's rowwise recipe asks for this setting.
    with config.patch(emulate_precision_casts=setup.endswith("torchao-rowwise")):
        compiled = compile_for_h100(model.blocks[0], lambda: model(tokens, tokens).backward())
    return Count(compiled, launches(compiled))


def report(setups: list[str], shape: str, listing: bool, keep: Path | None) -> None:
    peer, rows = count(PEER, shape), []
    for setup in setups:
        found = count(setup, shape)
        if listing:
            lines = (f"  {side:9}{size / 1e6:8.1f} MB  {name}" for side, name, size in found.launches)
            print(f"{shape} {setup}", *lines, sep="\n", end="\n\n")
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            for side in ("forward", "backward"):
                path = keep / f"{shape}-{setup.replace(':', '-')}-{side}.py"
                path.write_text(getattr(found.compiled, side).code)
        moved, saved = (f"{size / 1e6:,.0f}" for size in (found.moved, found.saved))
        shares = found.moved / peer.moved, found.saved / peer.saved
        rows.append((setup, len(found.launches), moved, shares[0], saved, shares[1]))
    print_table((shape, "launches", "MB moved", "of torchao's", "MB saved", "of torchao's"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("setups", nargs="*", default=["plain:bf16", PEER, "plain:rowwise", "lean:rowwise"])
    parser.add_argument("--shape", choices=SHAPES, action="append", help="may be repeated; 1b by default")
    parser.add_argument("--list", action="store_true", help="print each launch's bytes")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="write the generated code there")
    options = parser.parse_args()
    for shape in options.shape or ["1b"]:
        report(options.setups, shape, options.list, options.keep)


if __name__ == "__main__":
    main()
