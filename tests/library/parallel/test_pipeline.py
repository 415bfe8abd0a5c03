"""1F1B under torch.distributed.pipelining, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.checkpoint import checkpoint

import fp8dist

from ...ranks import run_on_ranks
from ..helpers import RECIPES, assert_close, converted, mlp
from ..wire import gradients


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def pipeline_equals_one_process():
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    index, loss_fn = mesh["pp"].get_local_rank(), nn.functional.mse_loss
    for recipe in RECIPES:
        whole = converted(nn.Sequential(mlp(), mlp(seed=1)), recipe)
        own = converted(Recomputed(*mlp(seed=index)), recipe)
        if mesh["dp"].size() > 1:
            for module in (own[0], own):
                fully_shard(module, mesh=mesh["dp"])
        stage = PipelineStage(own, index, 2, torch.device("cpu"), group=mesh["pp"].get_group())
        schedule = Schedule1F1B(stage, 4, loss_fn)
        optimizer = fp8dist.AdamW(own.parameters(), 0.0, max_grad_norm=1, pipeline_group=mesh["pp"])
        for step in range(3):
            torch.manual_seed(step)
            x, y = torch.randn(16, 32) * 1.2**step, torch.randn(16, 32)
            schedule.step(x) if index == 0 else schedule.step(target=y)
            losses = [loss_fn(whole(a), b) for a, b in zip(x.chunk(4), y.chunk(4), strict=True)]
            (sum(losses) / 4).backward()
            assert_close(gradients(own), gradients(whole[index]), 1e-3)
            optimizer.step()
            norm = torch.cat([p.grad.flatten() for p in whole.parameters()]).norm()
            assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-3)
            for each in (own, whole):
                each.zero_grad()


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_one_forward_one_backward_with_recomputation(world_size):
    run_on_ranks(world_size, pipeline_equals_one_process)
