"""What PyTorch guarantees under its own plans, and must under ours."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.parallel import parallelize_module

import fp8dist

from ...ranks import run_on_ranks
from ..helpers import converted, mlp
from .test_plans import line, plan


def changed_before_backward():
    x = distribute_tensor(torch.randn(2, 8, 32), line(), [Shard(1)]).requires_grad_()
    for plans, changed in ((fp8dist, 1), (fp8dist, 3), (parallel, 1), (fp8dist, 0), (fp8dist, "input")):
        model = converted(nn.Sequential(fp8dist.ops.RMSNorm(32), *mlp()))
        steps = {"0": parallel.SequenceParallel()} | dict(zip("13", plan(plans).values(), strict=True))
        parallelize_module(model, line(), steps)
        model(x).sum().backward()
        output = model(input := x * 1)
        input.mul_(2) if changed == "input" else torch.optim.SGD([model[changed].weight], 1.0).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(output.sum(), x)


class Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x.to_local()


def input_read_by_more_than_its_layers():
    x = torch.randn(2, 4, 32)
    for plans, compiles in ((fp8dist, None), (fp8dist, "module"), (fp8dist, "forward"), (parallel, None)):
        model = converted(Residual(*mlp()))
        parallelize_module(model, line(), {"0": fp8dist.ColwiseParallel(), "2": fp8dist.RowwiseParallel()})
        parallelize_module(
            model, line(), plans.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        )
        if compiles == "forward":
            model.forward = torch.compile(model.forward, backend="aot_eager")
        call = torch.compile(model, backend="aot_eager") if compiles == "module" else model
        if plans is parallel:
            assert call(x).shape == (2, 8, 32)
            continue
        with pytest.raises(RuntimeError, match="something else reads it too"):
            call(x)


@pytest.mark.parametrize("case", [changed_before_backward, input_read_by_more_than_its_layers])
def test_on_two_ranks(case):
    run_on_ranks(2, case)
