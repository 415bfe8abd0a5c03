"""Tensor-parallel plans beyond the grid: odd sizes, outliers, hooks, and PyTorch's own plans."""

import ast
import itertools
import math
import random
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor, parallel
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8dist
from fp8dist.parallel.wire import gather

from ...ranks import run_on_ranks
from ..helpers import RECIPES, add_cast_hooks, assert_close, converted, error, mlp, run
from ..wire import Wire, gradients, whole

HIGH_PRECISION_WEIGHT_GRAD = fp8dist.Recipe(high_precision_weight_grad=True)


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def plan(plans=fp8dist, layout=Shard(1), local=False):  # noqa: B008
    return {
        "0": plans.ColwiseParallel(input_layouts=layout),
        "2": plans.RowwiseParallel(output_layouts=layout, use_local_output=local),
    }


def run_sharded(model, x, grad, layout=Shard(1), call=None):  # noqa: B008
    model.zero_grad()
    x = distribute_tensor(x, line(), [layout]).requires_grad_()
    output = (model if call is None else call)(x)
    output.backward(distribute_tensor(grad, line(), [layout]))
    return {"output": whole(output), "input": whole(x.grad)} | gradients(model)


def odd_sizes():
    draw = random.Random(dist.get_world_size())
    for recipe in (*RECIPES, HIGH_PRECISION_WEIGHT_GRAD):
        cases = [
            ((2, 31, 130), 33, 1),
            ((3, 1, 20), 8, 1),
            ((5, 4, 20), 8, 0),
            ((2, 4, 260), 8, 2),
            ((2, 0, 20), 8, 1),
        ]
        cases += [((2, draw.randint(1, 40), draw.randint(8, 300)), draw.randint(8, 300), 1) for _ in range(2)]
        for shape, hidden, dim in cases:
            original, (x, grad) = mlp(shape[-1], hidden), torch.randn(2, *shape)
            model = parallelize_module(converted(original, recipe), line(), plan(layout=Shard(dim)))
            assert_close(
                run_sharded(model, x, grad, Shard(dim)), run(converted(original, recipe), x, grad), 5e-3
            )


@pytest.mark.parametrize("world_size", [2, 3])
def test_uneven_tokens_and_widths_on_any_dimension(world_size):
    run_on_ranks(world_size, odd_sizes)


class Writes(TorchDispatchMode):
    """Records each new tensor of at least `nbytes` bytes, with the operator that wrote it."""

    def __init__(self, nbytes):
        super().__init__()
        self.nbytes, self.found = nbytes, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        given = {t.untyped_storage().data_ptr() for t in tree_leaves(args) if isinstance(t, torch.Tensor)}
        for tensor in tree_leaves(result):
            is_new = type(tensor) is torch.Tensor and tensor.untyped_storage().data_ptr() not in given
            if is_new and tensor.nbytes >= self.nbytes:
                self.found.append((func.namespace, tensor.dtype, tensor.nbytes))
        return result


def copies_in_a_gather():
    for recipe, batch in itertools.product(("rowwise", "blockwise"), (1, 3)):
        x = torch.randn(batch, 16, 256) * torch.logspace(-9, 9, 16)[:, None]
        shard = fp8dist.to_float8(distribute_tensor(x, line(), [Shard(1)]), recipe)
        with Wire() as wire, Writes(x.numel() // 2) as writes:
            gathered = gather(shard).to_local()
        expected = fp8dist.to_float8(x, recipe)
        assert torch.equal(gathered.fp8.view(torch.uint8), expected.fp8.view(torch.uint8))
        assert torch.equal(gathered.scale, expected.scale)
        assert [call.kind for call in wire.calls] == ["all_reduce", "all_gather"]
        interleaving = [("aten", torch.int64, x.numel())] if batch > 1 else []
        assert writes.found == [("_c10d_functional", torch.uint8, x.numel()), *interleaving]


def test_a_gather_copies_nothing_for_one_sequence_and_once_for_several():
    run_on_ranks(2, copies_in_a_gather)


def copies_in_a_compiled_gather():
    compiled = torch.compile(lambda x: gather(fp8dist.to_float8(x)), fullgraph=True, dynamic=False)
    for batch in (1, 3):
        x = torch.randn(batch, 16, 256)
        gathered, (code,) = run_and_get_code(compiled, distribute_tensor(x, line(), [Shard(1)]))
        assert torch.equal(gathered.to_local().dequantize(), fp8dist.to_float8(x).dequantize())
        after_gather = code.rpartition("all_gather_into_tensor_coalesced.default(")[2]
        shapes = [
            ast.literal_eval(shape) for shape in re.findall(r"empty_strided_cpu\((\(.*?\))", after_gather)
        ]
        assert sum(math.prod(shape) >= x.numel() for shape in shapes) == (batch > 1)


@pytest.mark.slow
def test_a_compiled_gather_copies_no_more():
    run_on_ranks(2, copies_in_a_compiled_gather)


def uneven_local_tensors():
    for recipe in (*RECIPES, HIGH_PRECISION_WEIGHT_GRAD):
        model = parallelize_module(converted(mlp(), recipe), line(), plan(local=True))
        with pytest.raises(RuntimeError, match="shards of this input differ in length"):
            model(torch.randn(2, 16 - dist.get_rank(), 32))


def test_uneven_local_tensors_are_refused_on_every_rank():
    run_on_ranks(2, uneven_local_tensors)


def outlier_on_one_rank():
    for recipe in ("rowwise", "blockwise"):
        original, (x, grad) = mlp(bias=False), torch.randn(2, 2, 16, 32)
        x[0, 0] *= 1e6
        grad[0, 0] *= 1e6
        model = parallelize_module(converted(original, recipe), line(), plan())
        actual, alone, true = (
            run_sharded(model, x, grad),
            run(converted(original, recipe), x, grad),
            run(original, x, grad),
        )
        for name in ("output", "input"):
            assert (
                error(actual[name][:, 1:], true[name][:, 1:])
                < 1.05 * error(alone[name][:, 1:], true[name][:, 1:])
                < 0.08
            )


def test_an_outlier_on_one_rank_costs_the_other_tokens_nothing():
    run_on_ranks(2, outlier_on_one_rank)


def other_arrangements():
    x, grad = torch.randn(2, 2, 16, 32)
    for recipe in RECIPES:
        expected = run(converted(mlp(), recipe), x, grad)
        for layout in (Shard(1), Replicate()):
            for model in (
                parallelize_module(converted(mlp(), recipe), line(), plan(parallel, layout)),
                fp8dist.convert(parallelize_module(mlp(), line(), plan(layout=layout)), recipe),
                parallelize_module(add_cast_hooks(converted(mlp(), recipe)), line(), plan(layout=layout)),
                distribute_module(converted(mlp(), recipe), line()),
            ):
                assert_close(run_sharded(model, x, grad, layout), expected, 5e-3)
                assert all(p.grad.placements == p.placements for p in model.parameters())
    unconverted = parallelize_module(mlp(), line(), plan())
    assert_close(run_sharded(unconverted, x, grad), run(mlp(), x, grad), 1e-5)


def test_stock_plans_either_order_hooks_and_replicated_weights():
    run_on_ranks(2, other_arrangements)


def hooks_around_a_plan(backend):
    x, grad = torch.randn(2, 2, 16, 32)
    for recipe in ("rowwise", "delayed"):
        stock = {
            "0": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
            "2": parallel.RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
        }
        model = add_cast_hooks(parallelize_module(converted(mlp(), recipe), line(), stock))
        call = torch.compile(model, backend=backend, fullgraph=True) if backend else model
        assert_close(run_sharded(model, x, grad, call=call), run(converted(mlp(), recipe), x, grad), 5e-3)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_casts_in_hooks_on_dtensors(backend):
    run_on_ranks(2, hooks_around_a_plan, backend)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(32), mlp()

    def forward(self, x):
        return x + self.layers(self.norm(x))


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, *, x, positions):
        assert positions.tolist() == [list(range(16))]
        return self.layers(x)


def preparing_inputs():
    x, inner = (
        torch.randn(2, 16, 32),
        {f"layers.{k}": v for k, v in plan(layout=Replicate(), local=True).items()},
    )
    own = x.chunk(2, 1)[dist.get_rank()]
    model = parallelize_module(converted(Residual()), line(), inner)
    options = {"input_layouts": Shard(1), "desired_input_layouts": Replicate(), "use_local_output": True}
    parallelize_module(model, line(), fp8dist.PrepareModuleInput(**options))
    assert error(model(own), converted(Residual())(x)) < 1e-3

    model = parallelize_module(converted(ByKeyword()), line(), inner)
    prepare = fp8dist.PrepareModuleInput(
        input_kwarg_layouts={"x": Shard(1), "positions": Shard(1)},
        desired_input_kwarg_layouts={"x": Replicate(), "positions": Replicate()},
        use_local_output=True,
    )
    with Wire() as wire:
        output = parallelize_module(model, line(), prepare)(
            x=own, positions=torch.arange(16).view(2, 1, 8)[dist.get_rank()]
        )
    assert [call.dtype for call in wire.of("all_gather")] == [torch.uint8, torch.int64]
    assert error(output, converted(mlp())(x)) < 1e-3


def test_prepare_module_input_casts_only_what_fp8_layers_alone_read():
    run_on_ranks(2, preparing_inputs)


def plan_on_the_compiled_module():
    x, grad = torch.randn(2, 2, 16, 32)
    inner = plan() | {"0": fp8dist.ColwiseParallel()}
    for compiles_layers in (False, True):
        model = parallelize_module(converted(mlp()), line(), plan() if compiles_layers else inner)
        if not compiles_layers:
            prepare = fp8dist.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
            parallelize_module(model, line(), prepare)
        for module in model[::2] if compiles_layers else [model]:
            module.compile(backend="aot_eager", dynamic=False)
        assert_close(run_sharded(model, x, grad), run(converted(mlp()), x, grad), 5e-3)


def test_hooks_that_are_compiled_apart_from_the_forward():
    run_on_ranks(2, plan_on_the_compiled_module)


def kernels_get_plain_tensors():
    x, grad = torch.randn(2, 2, 16, 32)
    model = converted(nn.Sequential(fp8dist.ops.RMSNorm(32), *mlp()), skip="1")
    layers = {str(int(name) + 1): each for name, each in plan(parallel).items()}
    parallelize_module(model, line(), {"0": parallel.SequenceParallel()} | layers)
    model.load_state_dict(model.state_dict(), assign=True)
    with (
        mock.patch("fp8dist.cast.quantize.uses_kernels", return_value=False) as casts,
        mock.patch("fp8dist.ops.norm.uses_kernels", return_value=False) as producers,
    ):
        run_sharded(model, x, grad)
    for asked in (casts, producers):
        assert {type(call.args[0]) for call in asked.call_args_list} == {torch.Tensor}


def test_pending_collectives_and_shard_markers_are_unwrapped_for_the_kernels():
    run_on_ranks(2, kernels_get_plain_tensors)


def changing_lengths():
    for recipe in ("tensorwise", "blockwise"):
        model = parallelize_module(converted(mlp(), recipe), line(), plan())
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        for tokens in (16, 24, 32):
            x, grad = torch.randn(2, 2, tokens, 32)
            assert_close(
                run_sharded(model, x, grad, call=compiled), run(converted(mlp(), recipe), x, grad), 5e-3
            )


@pytest.mark.slow
def test_compiled_with_a_sequence_length_that_changes():
    run_on_ranks(2, changing_lengths)


def tied_under_both():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    original, tokens = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32)), torch.arange(32).view(2, 16)
    model, unsharded = converted(original), converted(original)
    tied = {
        "0": fp8dist.RowwiseParallel(input_layouts=Replicate()),
        "1": fp8dist.ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tp"], tied)
    for each in (model, unsharded):
        each[1].weight = each[0].weight
    fully_shard(model, mesh=mesh["dp"])
    for _ in range(2):
        for each in (model, unsharded):
            each(tokens).square().sum().backward()
        assert_close(gradients(model), gradients(unsharded), 1e-3)


def test_a_tied_head_under_fsdp_and_tensor_parallel():
    run_on_ranks(4, tied_under_both)
