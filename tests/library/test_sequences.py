"""Whatever a user has done to a converted model, it equals one newly converted from the same weights."""

import contextlib
import copy
import dataclasses
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import checkpoint

import fp8dist

from ..ranks import run_on_ranks
from .helpers import RECIPES, assert_close, converted
from .wire import gradients, whole

SEQUENCES = int(os.environ.get("FP8DIST_EXAMPLES", "40")) // 4
LAYERS, WIDTH = 3, 21
# Room for the jumps between one use and the next, which delayed scaling is allowed to saturate.
DELAYED = dataclasses.replace(fp8dist.RECIPES["delayed"], history=fp8dist.History(margin=3))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, x, path, write=None, recomputes=False):
        size = x.detach().std()
        for index in path:
            if write:
                write(self, index)
            layer = self.layers[index]
            x = checkpoint(layer, x, use_reentrant=False) if recomputes else layer(x)
            x = x * (size / x.detach().std())
        return x / size

    other_entry = forward


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def load(layer, factor, **options):
    layer.load_state_dict({name: value * factor for name, value in layer.state_dict().items()}, **options)


WRITES = [
    lambda layer, factor: layer.weight.mul_(factor),
    lambda layer, factor: layer.weight.data.mul_(factor),
    lambda layer, factor: torch._foreach_mul_([layer.weight], factor),
    lambda layer, factor: local(layer.weight).t()[2].mul_(factor),
    lambda layer, factor: layer.state_dict()["weight"].mul_(factor),
    load,
]


class User:
    """Does the same to the model under test and to a reference, which is made anew for each comparison."""

    def __init__(self, seed):
        self.draw, self.recipe = random.Random(seed), RECIPES[seed % len(RECIPES)]
        torch.manual_seed(seed)
        self.model, self.size = converted(Model(), DELAYED if self.recipe == "delayed" else self.recipe), 1.0
        self.factors = [0.9, 1.1] if self.recipe == "delayed" else [0.2, 3.0]
        if dist.is_initialized():
            for layer in self.model.layers:
                fully_shard(layer)
            fully_shard(self.model)
            if self.draw.random() < 0.5:
                register_fsdp_forward_method(self.model, "other_entry")
            if self.draw.random() < 0.5:
                self.model.layers[0].set_modules_to_backward_prefetch([self.model.layers[2]])
        self.model(self.batch(), [0])

    def batch(self):
        return torch.randn(9, WIDTH) * self.size

    def path(self):
        return self.draw.choices(range(LAYERS), k=self.draw.randint(1, 3))

    def writer(self):
        route, factor = self.draw.choice(WRITES), self.draw.choice(self.factors)
        return torch.no_grad()(lambda model, index: route(model.layers[index], factor))

    def compare(self, action):
        reference = Model().train(self.model.training)
        reference.load_state_dict({name: whole(value) for name, value in self.model.state_dict().items()})
        for ours, theirs in zip(self.model.parameters(), reference.parameters(), strict=True):
            theirs.requires_grad_(ours.requires_grad)
        is_delayed = self.recipe == "delayed" and self.model.training
        results, entry = [], self.draw.choice(["__call__", "other_entry", "forward"])
        for model in (self.model, reference if is_delayed else converted(reference, self.recipe)):
            model.zero_grad()
            results.append({"result": action(model, getattr(model, entry))} | gradients(model))
        assert_close(*results, 0.25 if is_delayed else 1e-5)

    def evaluate(self):
        x, path, mode = (
            self.batch(),
            self.path(),
            self.draw.choice([torch.no_grad, torch.inference_mode, torch.enable_grad]),
        )
        if dist.is_initialized() and dist.get_world_size() == 1 and mode is torch.inference_mode:
            return  # FSDP itself cannot make a first gather in that mode on one rank.
        self.compare(mode()(lambda model, call: call(x, path)))

    def train(self):
        """Up to three passes in flight."""
        passes, recomputes = (
            [(self.batch(), self.path()) for _ in range(self.draw.randint(1, 3))],
            self.draw.random() < 0.5,
        )

        def action(model, call):
            outputs = [call(x.clone().requires_grad_(), path, None, recomputes) for x, path in passes]
            for output in outputs:
                output.sin().sum().backward()
            return torch.stack(outputs).detach()

        self.compare(action)

    def write_in_forward(self):
        x, path, write = self.batch(), self.path(), self.writer()
        self.compare(torch.no_grad()(lambda model, call: call(x, path, write)))

    def accumulate(self):
        batches = [(self.batch(), self.path()) for _ in range(3)]
        write, index = self.writer() if self.draw.random() < 0.6 else None, self.draw.randrange(LAYERS)

        def action(model, call):
            def loss_fn(batch):
                if write:
                    write(model, index)
                return call(batch[0].clone().requires_grad_(), batch[1]).sin().square().sum()

            return fp8dist.accumulate_gradients(model, batches, loss_fn)

        self.compare(action)

    def write(self):
        self.writer()(self.model, self.draw.randrange(LAYERS))

    def write_on_one_rank(self):
        layer = self.draw.choice(self.model.layers)
        if not dist.is_initialized() or dist.get_rank() == 0:
            local(layer.weight.data).mul_(self.factors[1])

    def assign(self):
        layer = self.draw.choice(self.model.layers)
        load(layer, self.factors[1], assign=True)

    def step(self):
        kind, options = self.draw.choice(
            [(torch.optim.AdamW, {"fused": True}), (torch.optim.SGD, {"foreach": True}), (fp8dist.AdamW, {})]
        )
        kind(self.model.parameters(), lr=0.01, **options).step()

    def freeze_or_thaw(self):
        self.draw.choice(self.model.layers).requires_grad_(self.draw.random() < 0.5)

    def switch_mode(self):
        self.model.train(self.draw.random() < 0.7)

    def drift(self):
        self.model.train()
        for _ in range(12 if self.recipe == "delayed" else 0):
            self.size *= 1.4
            x = self.batch()
            outputs = [self.model(x, [index]).sin().sum() for index in range(LAYERS)]
            if any(output.requires_grad for output in outputs):
                sum(outputs).backward()

    def average(self):
        """Copies a weight while FSDP has it gathered."""
        layer = self.draw.choice(self.model.layers)
        exact = whole(layer.weight.detach()).clone()
        if isinstance(layer, FSDPModule):
            layer.unshard()
        with contextlib.suppress(RuntimeError):
            assert torch.equal(torch.zeros(WIDTH, WIDTH).copy_(layer.weight.detach()), exact)
        if isinstance(layer, FSDPModule):
            layer.reshard()

    def differentiate_twice(self):
        if not isinstance(self.model, FSDPModule):
            with contextlib.suppress(RuntimeError):
                assert torch.autograd.functional.hessian(
                    lambda x: self.model(x, [0]).sin().sum(), self.batch()[:1]
                ).any()

    def copy(self):
        if not isinstance(self.model, FSDPModule):
            self.model = copy.deepcopy(self.model)
        fp8dist.load_history_state_dict(self.model, fp8dist.history_state_dict(self.model))


COMPARISONS = [
    User.average,
    User.differentiate_twice,
    User.evaluate,
    User.train,
    User.write_in_forward,
    User.accumulate,
]
CHANGES = [
    User.write,
    User.write_on_one_rank,
    User.assign,
    User.step,
    User.freeze_or_thaw,
    User.switch_mode,
    User.drift,
    User.copy,
]


def sequences():
    for seed in range(SEQUENCES):
        user, done = User(seed), []
        try:
            for _ in range(20):
                done.append(user.draw.choice(COMPARISONS * 2 + CHANGES))
                done[-1](user)
        except Exception as error:
            error.add_note(f"seed {seed}, {user.recipe}: {[action.__name__ for action in done]}")
            raise


@pytest.mark.parametrize("ranks", [0, 1, 2])
def test_any_sequence_of_uses(ranks):
    run_on_ranks(ranks, sequences) if ranks else sequences()
