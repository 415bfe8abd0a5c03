"""The scales of many weights, computed together."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

import fp8dist
from fp8dist.weights import scales

from ...ranks import run_on_ranks
from ..helpers import RECIPES, converted


def expected_scales(weight, tile):
    """Tile by tile, the smallest power of two under which the bf16 weight fits e4m3."""

    def scale(block):
        amax = block.abs().max().item()
        return 2.0 ** math.ceil(math.log2(amax / 448)) if math.isfinite(amax) else math.inf

    rows, columns = (side or length for side, length in zip(tile, weight.shape, strict=True))
    bands = weight.detach().bfloat16().cpu().split(rows)
    return torch.tensor([[scale(block) for block in band.split(columns, 1)] for band in bands])


def run_once(model, recipe, dim=0, device="cpu"):
    model = converted(model, recipe).to(device)
    fully_shard(
        model,
        mesh=init_device_mesh(device, (dist.get_world_size(),)),
        mp_policy=MixedPrecisionPolicy(torch.bfloat16),
        shard_placement_fn=lambda _: Shard(dim),
    )
    with torch.no_grad():
        model(torch.ones(1, model[0].in_features, device=device))
    return model


def each_weight_keeps_its_own_scales(device):
    # On three ranks, shards begin and end inside blocks.
    shapes = [(150, 270), (270, 150)] * 5
    original = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in shapes))
    for index, layer in enumerate(original):
        rows, columns = layer.weight.shape
        spread = 2.0 ** (torch.randint(-9, 1, (rows, 1)) + torch.randint(-9, 1, (columns,)))
        layer.weight.data = torch.randn(rows, columns) ** 5 * spread * 7.0 ** (index - 5)
    original[2].weight.data[-1, -1], original[3].weight.data[0, 0] = math.nan, -math.inf
    row_blocks = fp8dist.Cast(tile=(1, 128))
    recipes = [*RECIPES, fp8dist.Recipe(row_blocks, row_blocks, row_blocks)]
    two_shards = 2 * original[0].weight.nbytes // dist.get_world_size()
    for recipe, dim, limit in itertools.product(recipes, (0, 1), (two_shards, 1 << 24)):
        with mock.patch.object(scales, "_MOST_BYTES_JOINED", limit):
            model = run_once(original, recipe, dim, device)
        for layer, plain in zip(model, original, strict=True):
            expected = expected_scales(plain.weight, layer.recipe.weight.tile)
            assert torch.equal(layer.weight_state.scale[0].cpu(), expected), (recipe, dim, limit)


def test_weights_measured_together_keep_their_own_scales_and_faults():
    run_on_ranks(3, each_weight_keeps_its_own_scales, "cpu")


@pytest.mark.gpu
def test_weights_measured_together_on_a_gpu():
    run_on_ranks(1, each_weight_keeps_its_own_scales, "cuda", backend="nccl")


class Work(TorchDispatchMode):
    """Counts the operators that are not views, and notes the largest matrix that shards are joined into."""

    def __init__(self):
        super().__init__()
        self.operators = self.largest_copy = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators += not func.is_view
        if func is torch.ops.aten.cat.default:
            self.largest_copy = max(self.largest_copy, result.nbytes)
        return result


def work_of_a_refresh(recipe, layers, width):
    model = run_once(nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))), recipe)
    with Work() as work:
        model[0].weight_state.root.measure_for(model[0].weight_state, torch.zeros(1))
    return work


def few_operators_and_small_copies():
    for recipe in RECIPES:
        assert work_of_a_refresh(recipe, 3, 32).operators == work_of_a_refresh(recipe, 30, 32).operators
    with mock.patch.object(scales, "_MOST_BYTES_JOINED", 1 << 16):
        assert work_of_a_refresh("rowwise", 20, 64).largest_copy == 1 << 16
        assert work_of_a_refresh("rowwise", 3, 256).largest_copy < 1 << 12


def test_more_layers_take_no_more_operators_and_large_shards_are_not_copied():
    run_on_ranks(1, few_operators_and_small_copies)
