"""Every recipe on every layout, against the unsharded model, with the bytes on the wire."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import fp8dist

from ...ranks import run_on_ranks
from ..helpers import RECIPES, assert_close, error
from ..wire import Wire, assert_same_on_all_ranks, gradients, ranks_of

WIDTH, HIDDEN, BLOCKS, BATCH, TOKENS = 136, 264, 2, 4, 12

# Replicas, FSDP shards, tensor-parallel ranks, and whether the sequence is sharded.
LAYOUTS = {
    "one process": (1, 1, 1, False),
    "fsdp": (1, 2, 1, False),
    "hsdp": (2, 2, 1, False),
    "tp": (1, 1, 2, False),
    "tp+sp": (1, 1, 2, True),
    "fsdp*tp": (1, 2, 2, True),
}


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """A plain feed-forward layer behind PrepareModuleInput, then a fused one."""

    def __init__(self):
        super().__init__()
        self.plain = FeedForward()
        self.fused = nn.Sequential(
            fp8dist.ops.RMSNorm(WIDTH),
            nn.Linear(WIDTH, 2 * HIDDEN),
            fp8dist.ops.SwiGLU(),
            nn.Linear(HIDDEN, WIDTH),
        )

    def forward(self, x):
        return self.plain(x) + self.fused(x)


class Model(nn.Module):
    """Blocks side by side: in a chain, a last-bit difference would tip later FP8 roundings."""

    def __init__(self, recipe, wrap=lambda forward: forward):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        for block in self.blocks:
            block.forward = wrap(block.forward)
        if recipe:
            fp8dist.convert(self, recipe)

    def forward(self, x):
        return sum(block(x) for block in self.blocks)


def parallelize(model, mesh, shards_sequence):
    outer = Shard(1) if shards_sequence else Replicate()
    plan = {
        "plain": fp8dist.PrepareModuleInput(input_layouts=outer, desired_input_layouts=Replicate()),
        "plain.gate": fp8dist.ColwiseParallel(),
        "plain.up": fp8dist.ColwiseParallel(),
        "plain.down": fp8dist.RowwiseParallel(output_layouts=outer),
        "fused.1": fp8dist.ColwiseParallel(input_layouts=outer),
        "fused.3": fp8dist.RowwiseParallel(output_layouts=outer),
    }
    for block in model.blocks:
        if mesh["tp"].size() > 1:
            parallelize_module(
                block, mesh["tp"], plan | ({"fused.0": SequenceParallel()} if shards_sequence else {})
            )
    if mesh["shard"].size() > 1:
        dp = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
        for module in (*model.blocks, model):
            fully_shard(module, mesh=dp)


def wrapper(variant):
    def wrap(forward):
        if "checkpoint" in variant:
            forward = functools.partial(checkpoint, forward, use_reentrant=False)
        backend = next((name for name in ("aot_eager", "inductor") if name in variant), None)
        return torch.compile(forward, backend=backend, fullgraph=True) if backend else forward

    return wrap


def check_layout(layout, recipe, variant, device="cpu"):
    replicas, shards, tp, shards_sequence = LAYOUTS[layout]
    mesh = init_device_mesh(device, (replicas, shards, tp), mesh_dim_names=("replicate", "shard", "tp"))
    model, unsharded, exact = (
        Model(recipe, wrapper(variant)).to(device),
        Model(recipe).to(device),
        Model(None),
    )
    exact.to(device, torch.float64)
    parallelize(model, mesh, shards_sequence)
    dp = replicas * shards
    dp_rank = mesh["replicate"].get_local_rank() * shards + mesh["shard"].get_local_rank()

    def own(tensor):
        tensor = tensor.chunk(dp)[dp_rank]
        return tensor.chunk(tp, 1)[mesh["tp"].get_local_rank()] if shards_sequence else tensor

    def step(model, x, grad):
        model.zero_grad()
        x = x.clone().requires_grad_()
        output = model(x)
        output.backward(grad)
        return output.detach(), x.grad

    for index in range(3):
        x, grad = torch.randn(2, BATCH, TOKENS, WIDTH, device=device)
        # An outlier on one rank, which every rank's scale must allow for.
        x[0, 0, 0] = 6 + index
        wire = Wire()
        with wire if variant == "eager" else torch.enable_grad():
            # FSDP averages over data-parallel ranks.
            output, grad_x = step(model, own(x), own(grad) * dp)
        actual = {"output": output, "input": grad_x / dp} | gradients(model)
        expected, true = (
            dict(zip(("output", "input"), map(own, step(m, x.to(t), grad.to(t))), strict=True)) | gradients(m)
            for m, t in ((unsharded, torch.float32), (exact, torch.float64))
        )
        assert_close(actual, expected, 5e-3 if device == "cpu" else 3e-2)
        for name in true:
            assert error(actual[name], true[name]) < 1.1 * error(expected[name], true[name]) + 1e-6, name
        for each in (model, unsharded, exact):
            with torch.no_grad():
                for parameter in each.parameters():
                    parameter.data.mul_(1.125)

    for history in fp8dist.history_state_dict(model).values():
        assert_same_on_all_ranks(history.to(device))
    if replicas > 1:
        for parameter in model.parameters():
            assert_same_on_all_ranks(parameter.grad.to_local(), mesh["replicate"].get_group())
    if variant == "eager":
        check_wire(wire, model, mesh, recipe, shards_sequence)


def check_wire(wire, model, mesh, recipe, shards_sequence):
    replicate, shard, tp = (ranks_of(mesh[name]) for name in mesh.mesh_dim_names)
    has_history = recipe == "delayed"

    def amax_reductions(ranks):
        return [call for call in wire.of("all_reduce", ranks) if call.dtype == torch.bfloat16]

    if len(shard) > 1:
        sizes = [p.to_local().numel() * len(shard) * (1 if p.dim() == 2 else 4) for p in model.parameters()]
        assert all(isinstance(p, DTensor) for p in model.parameters())
        assert wire.bytes_of("all_gather", shard) == 2 * sum(sizes)
        assert len(wire.of("all_reduce", shard)) == len(amax_reductions(shard)) == 1
    for ranks in (replicate, tp):
        assert len(amax_reductions(ranks)) == (has_history and len(ranks) > 1)
    if shards_sequence:
        # In each block, two inputs and two output gradients.
        gathers, rows = 4 * BLOCKS, BATCH // len(shard) * TOKENS
        scale_bytes = {"rowwise": 1, "blockwise": 2}.get(recipe, 0)
        assert [(c.dtype, c.nbytes) for c in wire.of("all_gather", tp)] == [
            (torch.uint8, rows * (WIDTH + scale_bytes))
        ] * gathers
        assert (
            len([c for c in wire.of("all_reduce", tp) if c.dtype == torch.float32 and c.nbytes <= 12])
            <= gathers
        )
        assert len(wire.of("reduce_scatter", tp)) == gathers
        assert all(call.nbytes <= 4 * WIDTH for call in wire.of("all_reduce", tp))


def world_size(layout):
    replicas, shards, tp, _ = LAYOUTS[layout]
    return replicas * shards * tp


def grid():
    for layout in LAYOUTS:
        for recipe in RECIPES:
            yield pytest.param(layout, recipe, "eager")
            is_central = layout == "fsdp*tp" and recipe in ("rowwise", "delayed")
            yield pytest.param(layout, recipe, "checkpoint", marks=() if is_central else pytest.mark.slow)
            marks = [pytest.mark.slow, *([pytest.mark.each_torch] if is_central else [])]
            yield pytest.param(layout, recipe, "aot_eager+checkpoint", marks=marks)
    for recipe in RECIPES:
        yield pytest.param("fsdp*tp", recipe, "inductor", marks=pytest.mark.slow)


@pytest.mark.parametrize(("layout", "recipe", "variant"), list(grid()))
def test_as_the_unsharded_model(layout, recipe, variant):
    run_on_ranks(world_size(layout), check_layout, layout, recipe, variant, timeout=500)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_gpus(layout, recipe):
    if torch.cuda.device_count() < world_size(layout):
        pytest.skip(f"needs {world_size(layout)} GPUs")
    run_on_ranks(world_size(layout), check_layout, layout, recipe, "eager", "cuda", backend="nccl")
