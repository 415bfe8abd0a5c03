"""A weight that is a stack of matrices, each with scales of its own."""

import itertools

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import fp8dist
from fp8dist.weights.root import mark
from fp8dist.weights.state import WeightState

from ...ranks import run_on_ranks


class Stack(nn.Module):
    def __init__(self, values, recipe):
        super().__init__()
        self.stack_state, self.stack = WeightState(recipe), nn.Parameter(values.clone())

    def __setattr__(self, name, value):
        if isinstance(value, DTensor):
            mark(value, name)
        super().__setattr__(name, value)

    def forward(self):
        return self.stack.dequantize()


def stacks_gather_as_their_matrices_cast():
    for recipe, (shape, dim) in itertools.product(
        list(fp8dist.RECIPES.values())[:3],
        [((4, 130, 140), 0), ((2, 5, 7), 0), ((2, 300, 140), 1), ((2, 130, 300), 2), ((2, 130, 384), 2)],
    ):
        values = torch.randn(shape) ** 5 * 2.0 ** torch.randint(-12, 1, (*shape[:2], 1))
        values *= 2.0 ** (-20 * torch.arange(shape[0]))[:, None, None]
        module = fully_shard(Stack(values, recipe), shard_placement_fn=lambda _, dim=dim: Shard(dim))
        expected = torch.stack([fp8dist.to_float8(matrix, recipe.weight).dequantize() for matrix in values])
        for _ in range(2):
            assert torch.equal(module(), expected), (recipe, shape)
            module.reshard()


def test_a_stack_gathers_in_fp8_along_any_axis():
    run_on_ranks(3, stacks_gather_as_their_matrices_cast)
