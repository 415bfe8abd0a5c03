"""One rank of the slow-link benchmark. `benchmarks.slow_link` starts it inside a network namespace."""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8dist
from fp8dist_train.architecture import Architecture

from .contenders import Setup, build_model, random_tokens
from .measuring import write_json
from .namespaces import limit_rate, link_bytes

TOKENS_PER_RANK = 16


class Run(NamedTuple):
    linears: str
    reduction: str
    """fp32, bf16, fp8, or "fp8 flat" for a single exchange among all ranks."""
    reshard: bool = True

    def __str__(self) -> str:
        return f"{self.linears}, {self.reduction} reduction{'' if self.reshard else ', no resharding'}"


class RingReduceScatter:
    """Moves the bytes that NCCL's ring would. gloo's own reduce-scatter moves twice as many."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        size, rank = group.size(), group.rank()
        parts = input_tensor.view(size, -1)
        total = parts[(rank - 1) % size]
        for hop in range(2, size + 1):
            received = torch.empty_like(total)
            # An all-to-all, as in the FP8 reduction, so that both meet the same transport.
            sent_sizes, received_sizes = (
                [len(total) * (peer == (rank + d) % size) for peer in range(size)] for d in (1, -1)
            )
            dist.all_to_all_single(received, total, received_sizes, sent_sizes, group=group)
            total = received.add_(parts[(rank - hop) % size])
        torch.div(total, size if op == dist.ReduceOp.AVG else 1, out=output_tensor)


def sharded_step(run: Run, shape: Architecture) -> tuple[Callable[[], None], int]:
    """A step of the plain Llama under FSDP2 with bf16 compute, and its number of parameters."""
    model = build_model(
        Setup(run.linears, fused=False), shape, "cpu", torch.float32, torch.bfloat16, sharded=True
    )
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(
        torch.bfloat16, torch.bfloat16 if run.reduction == "bf16" else torch.float32
    )
    for unit in (*model.blocks, model):
        fully_shard(
            unit, mesh=mesh, mp_policy=policy, reshard_after_forward=run.reshard and unit is not model
        )
        unit.set_custom_reduce_scatter(RingReduceScatter())
    if run.reduction.startswith("fp8"):
        fp8dist.enable_fp8_reduce_scatter(model, ranks_per_node=1 if run.reduction == "fp8 flat" else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = random_tokens(shape, dist.get_world_size(), TOKENS_PER_RANK, "cpu")[dist.get_rank(), None]

    def step() -> None:
        model(tokens[:, :-1], tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if run.linears == "torchao tensorwise":
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(model)

    return step, sum(parameter.numel() for parameter in model.parameters())


def measure(step: Callable[[], None]) -> tuple[float, int]:
    """Seconds and bytes on the link, until the last rank has finished."""
    dist.barrier()
    before = link_bytes()
    dist.barrier()  # so that no rank sends before the counter is read
    start = time.perf_counter()
    step()
    dist.barrier()
    seconds, crossed = time.perf_counter() - start, link_bytes() - before
    dist.barrier()
    return seconds, crossed


def main(folder: Path, rank: int) -> None:
    plan = json.loads((folder / "plan.json").read_text())
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=300), world_size=plan["ranks"], rank=rank)
    steps, results = {}, {}
    for run in (Run(*fields) for fields in plan["runs"]):
        step, parameters = sharded_step(run, Architecture(**plan["shape"]))
        step()
        results[str(run)] = {"parameters": parameters, "link_bytes": measure(step)[1], "seconds": {}}
        if run.reshard:
            steps[str(run)] = step
    for rate in plan["rates"]:
        if rank == 0:
            limit_rate(rate)
        rounds = min(plan["rounds"], math.ceil(rate / 25))  # a slow step is long, and varies little
        turns = [{name: measure(step)[0] for name, step in steps.items()} for _ in range(rounds)]
        for name in steps:
            results[name]["seconds"][rate] = min(turn[name] for turn in turns)
        if rank == 0:
            print(f"Measured {rate} Mbit/s", file=sys.stderr)
    if rank == 0:
        write_json(folder / "results.json", results)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
