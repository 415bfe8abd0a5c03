"""The FP8 reduce-scatter, against the exact sum."""

import math
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.profiler import ProfilerActivity, profile

import fp8dist
from fp8dist._torch.fsdp import sharded_parameters
from fp8dist.parallel.reduce_scatter import Float8ReduceScatter, _node_size

from ...ranks import run_on_ranks
from ..helpers import RECIPES, assert_close, converted, error, mlp
from ..wire import Wire, assert_same_on_all_ranks, gradients


class Given(nn.Module):
    """Each parameter's gradient is the tensor passed for it."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, grads):
        return sum((w * g).sum() for w, g in zip(self.weights, grads, strict=True) if g is not None)


def reduce(shapes, draw, ranks_per_node=None, prepare=lambda model: None, micro_batches=1, **options):
    """The reduced gradients, and the exact means of what `draw(shape, index)` gave on each rank."""
    model = fp8dist.enable_fp8_reduce_scatter(fully_shard(Given(shapes), **options), ranks_per_node)
    prepare(model)
    torch.manual_seed(dist.get_rank())
    expected = {}
    for _ in range(micro_batches):
        grads = [draw(shape, index) for index, shape in enumerate(shapes)]
        model(grads).backward()
        for index, grad in enumerate(grads):
            if grad is not None and model.weights[index].requires_grad:
                total = grad.double()
                dist.all_reduce(total)
                name = f"weights.{index}"
                expected[name] = expected.get(name, 0) + total / dist.get_world_size()
    return gradients(model), expected


def normal(shape, index):
    # Neighbours differ in size by far more than e4m3's range.
    return torch.randn(shape) * 10.0 ** (12 * (index % 3 - 1))


SHAPES = [(33, 50), (7,), (300, 129), (1,), (2, 1000), (5, 5), (3000,), (4, 16, 33)]


def within_four_percent(ranks_per_node):
    draw = random.Random(0)
    draws = [
        normal,
        lambda shape, index: torch.full(shape, 1.0625 * (dist.get_rank() + 1)),
        lambda shape, index: torch.randn(shape) * torch.randn(shape).mul(1.5).exp(),
        lambda shape, index: torch.zeros(shape),
    ]
    for shapes in (SHAPES, [(draw.randint(1, 300), draw.randint(1, 300)) for _ in range(6)]):
        for each in draws:
            actual, expected = reduce(shapes, each, ranks_per_node)
            assert_close(actual, expected, 0.04)
            assert_close(reduce(shapes, each, ranks_per_node)[0], actual, 0)
    actual, expected = reduce(SHAPES, normal, ranks_per_node)
    assert error(actual["weights.1"], expected["weights.1"]) < 1e-6
    return error(actual["weights.2"], expected["weights.2"])


@pytest.mark.parametrize(
    ("world_size", "ranks_per_node", "share_rounded"),
    [(2, None, 1 / 2), (3, None, 2 / 3), (4, None, 3 / 4), (4, 2, 1)],
)
def test_each_gradient_is_within_four_percent_and_repeatable(world_size, ranks_per_node, share_rounded):
    # One rounding errs by 2.6%, and in each hop a rank's own part is not rounded.
    measured = run_on_ranks(world_size, within_four_percent, ranks_per_node)[0]
    assert measured == pytest.approx(0.026 * math.sqrt(share_rounded), rel=0.05)


def bad_values(ranks_per_node):
    for bad in (math.inf, math.nan):
        for rank in range(dist.get_world_size()):

            def draw(shape, index, bad=bad, rank=rank):
                grad = torch.ones(shape)
                if dist.get_rank() == rank and index < 2:
                    grad.view(-1)[0] = bad
                return grad

            actual, _ = reduce(SHAPES, draw, ranks_per_node)
            assert [bool(grad.isfinite().all()) for grad in actual.values()] == [False] * 2 + [True] * 6
            assert not actual["weights.0"][0, 0].isfinite()


@pytest.mark.parametrize(("world_size", "ranks_per_node"), [(2, None), (4, 2)])
def test_inf_and_nan_reach_the_result(world_size, ranks_per_node):
    run_on_ranks(world_size, bad_values, ranks_per_node)


def fsdp_features():
    assert_close(*reduce(SHAPES, normal, micro_batches=3), 0.04)
    assert_close(*reduce(SHAPES, normal, prepare=lambda m: m.weights[0].requires_grad_(False)), 0.04)
    assert_close(*reduce(SHAPES, lambda shape, index: normal(shape, index) if index else None), 1e-6)
    assert_close(*reduce(SHAPES, normal, prepare=lambda m: m.set_force_sum_reduction_for_comms(True)), 0.04)
    assert_close(*reduce(SHAPES, normal, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)), 0.04)
    actual, expected = reduce(SHAPES, normal, prepare=lambda m: m.set_gradient_divide_factor(10.0))
    assert_close(actual, {name: mean * 4 / 10 for name, mean in expected.items()}, 0.04)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    actual, expected = reduce(SHAPES, normal, mesh=mesh)
    assert_close(actual, expected, 0.04)
    for grad in actual.values():
        assert_same_on_all_ranks(grad)

    mesh, results = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), []
    for finish in (fp8dist.enable_fp8_reduce_scatter, lambda model: model):
        plan = {"0": fp8dist.ColwiseParallel(), "2": fp8dist.RowwiseParallel()}
        model = finish(
            fully_shard(parallelize_module(converted(mlp(64, 130)), mesh["tp"], plan), mesh=mesh["dp"])
        )
        torch.manual_seed(mesh["dp"].get_local_rank())
        model(torch.randn(20, 64)).square().sum().backward()
        results.append(gradients(model))
    assert_close(*results, 0.04)
    assert error(results[0]["0.weight"], results[1]["0.weight"]) > 0.005

    with pytest.raises(ValueError, match="after fully_shard"):
        fp8dist.enable_fp8_reduce_scatter(mlp())


def test_accumulation_frozen_and_unused_parameters_divide_factors_hsdp_and_tp():
    run_on_ranks(4, fsdp_features)


def bytes_a_parameter():
    result = {}
    for recipe in RECIPES:
        for reshards in (True, False):
            model = converted(nn.Sequential(mlp(256, 512), nn.RMSNorm(256), mlp(256, 512)), recipe)
            for module in (model[0], model[2], model):
                fully_shard(module, reshard_after_forward=reshards)
            fp8dist.enable_fp8_reduce_scatter(model)
            with Wire() as wire:
                model(torch.randn(4, 256)).sum().backward()
            assert not wire.of("reduce_scatter")
            # An all-reduce moves its payload twice.
            total = sum(call.nbytes for call in wire.calls) + wire.bytes_of("all_reduce")
            result[recipe, reshards] = total / sum(p.numel() for p in model.parameters())
    return result


def test_bytes_on_the_wire():
    for (_, reshards), measured in run_on_ranks(2, bytes_a_parameter)[0].items():
        assert 2 + reshards < measured <= 2.1 + reshards


def hops_found_from_torchrun():
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    model = fp8dist.enable_fp8_reduce_scatter(fully_shard(Given([(512, 128)])))
    with Wire() as wire:
        model([torch.randn(512, 128)]).backward()
    return [call.nbytes for call in wire.of("all_to_all")]


def test_the_hop_between_nodes_carries_sums():
    row = 128 * 128 + 128 * 4
    assert run_on_ranks(4, hops_found_from_torchrun) == [[4 * row, 2 * row]] * 4


@pytest.mark.parametrize(
    ("nodes", "size"),
    [([5, 5, 7, 7], 2), ([5, 5, 5], 3), ([5, 7], 1), ([5, 5, 7], 1), ([5, 7, 5, 7], 1), ([5, 5, 7, 9], 1)],
)
def test_irregular_nodes_take_one_hop(nodes, size):
    assert _node_size(nodes) == size


def peak_temporary_memory(node_size):
    model = fully_shard(Given([(1024, 1024)]))
    buffer, output = torch.randn(1024 * 1024), torch.empty(1024 * 256)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        Float8ReduceScatter(sharded_parameters(model), node_size)(
            output, buffer, dist.group.WORLD, dist.ReduceOp.SUM
        )
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return changes.cumsum(0).max().item() / buffer.nbytes


@pytest.mark.parametrize("node_size", [1, 2])
def test_temporary_memory_stays_below_the_fp32_buffer(node_size):
    assert 0.25 < min(run_on_ranks(4, peak_temporary_memory, node_size)) < 1
