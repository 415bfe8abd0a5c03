"""`torchrun -m fp8dist_train CONFIG` is `fp8dist train CONFIG` on each rank."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
