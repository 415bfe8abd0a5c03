"""Writes to a weight while its scale or cast is kept, and reads of one that is gathered."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Shard

import fp8dist
from fp8dist._torch.dtensors import local_shard
from fp8dist.weights import state

from ...ranks import run_on_ranks
from ..helpers import RECIPES, assert_close, converted, mlp
from ..wire import Wire, gradients, whole
from .test_fsdp import TwoHeads, sharded, step


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


ROUTES = {
    "in place": lambda layer: layer.weight.mul_(3),
    "data": lambda layer: layer.weight.data.mul_(3),
    "out": lambda layer: torch.mul(layer.weight, 3, out=layer.weight.detach()),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 3),
    "local view": lambda layer: local(layer.weight).t().unbind()[5].mul_(30),
    "state dict": lambda layer: layer.state_dict()["weight"].mul_(3),
    "local state dict": lambda layer: local(layer.state_dict()["weight"]).mul_(3),
    "memory": lambda layer: torch.from_dlpack(local(layer.weight).detach()).mul_(3),
    "loading": lambda layer: layer.load_state_dict({k: v * 3 for k, v in layer.state_dict().items()}),
    "compiled": lambda layer: torch.compile(lambda w: w.mul_(3), backend="aot_eager")(layer.weight),
}


class UpdatesLaterLayer(nn.Sequential):
    def forward(self, x):
        x = self[1](self[0](x))
        with torch.no_grad():
            self.route(self[2])
        return self[2](x)


def writes_in_a_pass():
    x = torch.randn(8, 32)
    for index, route in enumerate(ROUTES.values()):
        original = UpdatesLaterLayer(*mlp(hidden=34))
        original.route, recipe = route, RECIPES[index % len(RECIPES)]
        options = {"shard_placement_fn": lambda p: Shard(p.dim() - 1)} if index == 1 else {}
        model, unsharded = sharded(original, recipe, **options), converted(original, recipe)
        for _ in range(2):
            assert_close(step(model.eval(), x), step(unsharded.eval(), x), 1e-5)


def writes_between_micro_batches():
    batches = torch.randn(3, 8, 32)
    for index, route in enumerate(ROUTES.values()):
        results, recipe = [], RECIPES[(index + 1) % len(RECIPES)]
        for model in (sharded(mlp(hidden=33), recipe).eval(), converted(mlp(hidden=33), recipe).eval()):

            def loss_fn(x, model=model, route=route):
                with torch.no_grad():
                    route(model[0])
                return model(x).norm()

            results.append({"loss": fp8dist.accumulate_gradients(model, batches, loss_fn)} | gradients(model))
        assert_close(*results, 1e-5)


def writes_before_backward():
    """FSDP gathers the new weights for backward, and they must not meet the old scale."""
    x, results = torch.randn(8, 32), []
    for model in (
        fully_shard(nn.Sequential(fully_shard(nn.Linear(32, 32)))),
        sharded(nn.Sequential(nn.Linear(32, 32))),
    ):
        with torch.no_grad():
            model[0].weight.fill_(1)
            x.grad = None
        output = model(x.requires_grad_())
        model[0].weight.data.mul_(8)
        output.sum().backward()
        results.append(x.grad)
    torch.testing.assert_close(*results)


def a_collective_writes():
    model, x = sharded(mlp()).eval(), torch.randn(8, 32)

    def loss_fn(index):
        if index:
            dist.all_reduce(model[2].weight.detach().to_local())
        return model(x).norm()

    torch.testing.assert_close(fp8dist.accumulate_gradients(model, [0, 1], loss_fn, [0, 1]), model(x).norm())


def all_writes():
    a_collective_writes()
    writes_in_a_pass()
    writes_between_micro_batches()
    writes_before_backward()


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_new_weights_are_used_whatever_wrote_them(world_size):
    run_on_ranks(world_size, all_writes)


def test_a_compiled_model_sees_writes_between_micro_batches():
    batches, losses = torch.randn(3, 8, 32), []
    for compiles in (True, False):
        model = converted(mlp())
        call = torch.compile(model, backend="aot_eager") if compiles else model

        def loss_fn(x, model=model, call=call):
            model[0].weight.data.mul_(3)
            return call(x).norm()

        losses.append(fp8dist.accumulate_gradients(model, batches, loss_fn))
    torch.testing.assert_close(*losses)


def writes_that_cannot_be_followed():
    original, x = UpdatesLaterLayer(*mlp()), torch.randn(8, 32)
    original.route = lambda layer: dist.get_rank() == 1 and layer.weight.to_local().mul_(3)
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="on only some ranks"):
            sharded(original)(x)
    else:
        assert sharded(original)(x).isnan().any()

    model = sharded(mlp())
    factors = iter([1, 8])

    def through_a_passing_state_dict(x):
        model.state_dict()["2.weight"].data.mul_(next(factors))
        return model(x).sum()

    with pytest.raises(RuntimeError, match="of a state dict"):
        fp8dist.accumulate_gradients(model, [x, x], through_a_passing_state_dict)

    model = sharded(mlp())
    alias = model.state_dict()["2.weight"]
    with pytest.raises(RuntimeError, match="of a state dict"):
        fp8dist.accumulate_gradients(model, [x, x], lambda x: (alias.data.mul_(8), model(x).sum())[1])


def test_a_write_that_cannot_be_followed_is_an_error_and_no_hang():
    run_on_ranks(2, writes_that_cannot_be_followed)


def skipped_unit_that_is_prefetched():
    x, original = torch.randn(4, 16), TwoHeads()
    model, unsharded = sharded(original, "tensorwise"), converted(original, "tensorwise")
    register_fsdp_forward_method(model, "other_entry")
    model.heads[0].set_modules_to_backward_prefetch([model.heads[1]])
    for _ in range(3):
        for each in (model, unsharded):
            each.zero_grad()
            fp8dist.accumulate_gradients(
                each, [[0], [1, 0]], lambda which, m=each: m.other_entry(x, which).norm()
            )
        assert_close(gradients(model), gradients(unsharded), 1e-5)
        for parameter in (*model.parameters(), *unsharded.parameters()):
            parameter.data.mul_(8)


def casts_and_collectives():
    model, batches = sharded(mlp()), torch.randn(3, 8, 32)
    with mock.patch.object(state, "quantize", wraps=state.quantize) as casts, Wire() as wire:
        fp8dist.accumulate_gradients(model, batches, lambda x: model(x).norm())
    assert (casts.call_count, len(wire.of("all_reduce"))) == (2, 1)
    assert all(layer.weight_state.held is None for layer in model[::2])


def reading_a_gathered_weight():
    model, x = fully_shard(converted(mlp())), torch.randn(4, 32)
    with torch.no_grad():
        model(x)
        weight = model[0].weight
        for read in (
            lambda: torch.empty(48, 32).copy_(weight),
            lambda: torch._foreach_lerp_([torch.zeros(48, 32)], [weight.data], 0.5),
            lambda: weight.detach().clone(),
            lambda: weight.t()[3].double() + 1,
            lambda: copy.deepcopy(weight),
            lambda: pickle.dumps(weight),
            lambda: weight.norm(),
            lambda: torch.compile(lambda w: w * 1, backend="aot_eager")(weight),
        ):
            with pytest.raises(RuntimeError, match=r"call reshard\(\)"):
                read()
        assert torch.equal(torch.ones_like(weight), weight.new_full((48, 32), 1))
        assert torch.equal(weight.dequantize(), fp8dist.to_float8(mlp()[0].weight).dequantize())
        model.reshard()
        assert torch.equal(whole(model[0].weight), mlp()[0].weight)

    # The model's own computation may store the weight, but a copy inside a training pass may not.
    model[2].register_forward_hook(lambda layer, _, output: output.clone().add_(layer.weight[:4, :32]))
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            model(x)
    model[2].register_forward_hook(lambda layer, *_: 0.1 * layer.weight.data)
    for read in (lambda: model(x), lambda: model[0].weight * 1):
        with pytest.raises(RuntimeError, match="gathered in FP8"):
            read()


def late_ties():
    def build(converts, from_head, recipe):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(33, 16), nn.Linear(16, 16), nn.Linear(16, 33, bias=False))
        fully_shard(fp8dist.convert(model, recipe) if converts else model)
        model[2 * (not from_head)].weight = model[2 * from_head].weight
        return model

    tokens = torch.arange(33)
    for from_head, recipe in ((False, "rowwise"), (True, "delayed")):
        model, plain = (build(converts, from_head, recipe) for converts in (True, False))
        for _ in range(2):
            for each in (model, plain):
                each(tokens).square().mean().backward()
            assert_close(gradients(model), gradients(plain), 0.1)
        assert model[0].weight is model[2].weight
        assert all(type(each.to_local()) is torch.Tensor for each in model.state_dict().values())


@pytest.mark.parametrize(
    "case", [skipped_unit_that_is_prefetched, casts_and_collectives, reading_a_gathered_weight, late_ties]
)
def test_on_two_ranks(case):
    run_on_ranks(2, case)


class Twice(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(layer(x))
        return x


def shards_measured(kind, layers):
    model = converted(Twice(*(nn.Linear(4, 4) for _ in range(layers))), "delayed")
    for layer in model:
        fully_shard(layer)
    if kind != "no root":
        fully_shard(model)(torch.ones(1, 4))
    with mock.patch.object(state, "local_shard", wraps=local_shard) as looks:
        (model if kind == "twice" else model.forward)(torch.ones(1, 4)).sum().backward()
    return looks.call_count


def work_is_linear():
    for kind in ("twice", "directly", "no root"):
        assert shards_measured(kind, 24) == 4 * shards_measured(kind, 6) > 0


def test_work_is_linear_in_the_layers_however_units_are_called():
    run_on_ranks(1, work_is_linear)
