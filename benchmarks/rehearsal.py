"""Trains on CPUs through the CUDA path, and counts its kernels' launches. It takes the trainer's arguments.

torchrun --nproc-per-node 2 -m benchmarks.rehearsal CONFIG [--no-hopper-cublas] [--section.key VALUE ...]

Every Triton kernel runs in the interpreter, and every FP8 product in a model of CUDA's. An emulated product,
or a cast in plain PyTorch, is an error.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--no-hopper-cublas",
        action="store_true",
        help="as on a GPU whose cuBLAS has no rowwise product: any but Hopper, or CUDA before 12.9",
    )
    options, for_trainer = parser.parse_known_args(arguments)
    if importlib.util.find_spec("triton") is None:
        parser.error("Triton is not installed")

    # Triton chooses the interpreter when it is imported, and PyTorch may import it.
    os.environ["TRITON_INTERPRET"] = "1"
    from fp8dist_train import cli

    from .cuda_path import cuda_path_on_cpu
    from .measuring import print_table

    with cuda_path_on_cpu(hopper_cublas=not options.no_hopper_cublas) as calls:
        status = cli.main(["train", *for_trainer, "--training.device", "cpu"])
    if status:
        return status
    if not calls.products:
        print("Nothing was rehearsed: no FP8 product ran.", file=sys.stderr)
        return cli.FAILED
    if os.environ.get("RANK", "0") == "0":
        print_table(["kernel", "launches on rank 0"], calls.launches.most_common())
        print_table(["FP8 product", "calls on rank 0"], calls.products.most_common())
    return 0


if __name__ == "__main__":
    sys.exit(main())
