"""Runs a plain function on several ranks, from an ordinary pytest test."""

import multiprocessing
import os
import pickle
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Ranks fork from a server that has paid for these imports once.
multiprocessing.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel", "pytest"]
)


def _rank_main(rank, world_size, folder, backend, timeout, environment, function, args):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout),
    )
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(world_size, function, *args, timeout=240, backend="gloo", environment=None):
    """Returns each rank's result. A rank that raises, or a hang, fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = mp.start_processes(
            _rank_main,
            (world_size, folder, backend, timeout, environment or {}, function, args),
            nprocs=world_size,
            join=False,
            start_method="forkserver",
        )
        deadline = time.monotonic() + timeout
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} did not finish within {timeout} s")
        finally:
            for process in ranks.processes:
                process.kill()
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world_size)]
