"""The FP8 all-gather under stock `fully_shard`."""

import copy
import io
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import Shard, distribute_tensor

import fp8dist

from ...ranks import run_on_ranks
from ..helpers import RECIPES, assert_close, converted, error, mlp
from ..wire import Wire, assert_same_on_all_ranks, gradients, whole


def sharded(model, recipe="rowwise", **options):
    """Each linear layer is a unit of its own."""
    model = converted(model, recipe)
    options.setdefault("mesh", init_device_mesh("cpu", (dist.get_world_size(),)))
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer is not model:
            fully_shard(layer, **options)
    return fully_shard(model, **options)


def step(model, x):
    """Every rank takes the same batch."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    output = model(x)
    output.float().square().sum().backward()
    return {"output": output.detach(), "input": x.grad} | gradients(model)


def random_shards_equal_the_whole():
    draw = random.Random(dist.get_world_size())
    shapes = [(33, 20), (2, 7), (1, 1), (300, 130), (129, 256)]
    shapes += [(draw.randint(1, 400), draw.randint(1, 300)) for _ in range(5)]
    for outputs, inputs in shapes:
        for recipe in RECIPES:
            dtype = draw.choice([torch.float32, torch.bfloat16])
            linear = nn.Sequential(nn.Linear(inputs, outputs, dtype=dtype))
            linear[0].weight.data *= 2.0 ** torch.randint(-20, 1, (outputs, 1)) * 10.0 ** draw.randint(-12, 6)
            model, unsharded = sharded(linear, recipe), converted(linear, recipe)
            x = torch.randn(draw.choice([0, 1, 17]), inputs, dtype=dtype)
            actual, expected = step(model, x), step(unsharded, x)
            assert torch.equal(actual["output"], expected["output"])
            assert_close(actual, expected, 1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_uneven_and_empty_shards_give_the_unsharded_result(world_size):
    run_on_ranks(world_size, random_shards_equal_the_whole)


def every_way_of_changing_weights(folder):
    def optimize(kind, **options):
        return lambda model, state: kind(model.parameters(), lr=20.0, **options).step()

    def through_data(model, state):
        for parameter in model.parameters():
            parameter.data.mul_(64)

    def on_one_rank(model, state):
        if dist.get_rank() == 1:
            model[0].weight.data.to_local().mul_(64)

    def through_dcp(model, state):
        dcp.save(state, checkpoint_id=folder / recipe)
        dcp.load(model.state_dict(), checkpoint_id=folder / recipe)

    routes = [
        optimize(torch.optim.SGD),
        optimize(torch.optim.AdamW, foreach=True),
        optimize(torch.optim.AdamW, fused=True),
        through_data,
        on_one_rank,
        lambda model, state: model.load_state_dict(state),
        lambda model, state: model.load_state_dict(state, assign=True),
        through_dcp,
    ]
    x = torch.randn(8, 32)
    for recipe in RECIPES:
        for route in routes:
            model = sharded(mlp(hidden=33), recipe).eval()
            before = step(model, x)["output"]
            route(model, {name: value * 64 for name, value in model.state_dict().items()})
            unsharded = converted(mlp(hidden=33), recipe).eval()
            unsharded.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
            assert torch.equal(model(x), unsharded(x))
            assert error(unsharded(x), before) > 1


def test_no_way_of_changing_weights_leaves_a_scale_stale(tmp_path):
    run_on_ranks(2, every_way_of_changing_weights, tmp_path)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])

    def forward(self, x, which):
        for index in which:
            x = self.heads[index](x)
        return x

    def other_entry(self, x, which):
        return self.forward(x, which)


def layers_that_sat_a_pass_out():
    def by_hand(model, x, which):
        for index in which if hasattr(model, "unshard") else ():
            model.heads[index].unshard()
        return model(x, which)

    def directly(model, x, which):
        return model.heads[which[0]](x)

    x = torch.randn(4, 16)
    for call in (
        lambda model, *args: model(*args),
        directly,
        by_hand,
        lambda model, *args: model.other_entry(*args),
    ):
        heads = TwoHeads()
        model, unsharded = sharded(heads, "tensorwise"), converted(heads, "tensorwise")
        register_fsdp_forward_method(model, "other_entry")
        if call is not by_hand:
            model(x, [0])
        for which in ([0], [1], [0], [0, 1, 0], [1]):
            with torch.no_grad():
                assert torch.equal(call(model, x, which), call(unsharded, x, which))
                for parameter in (*model.parameters(), *unsharded.parameters()):
                    parameter.data.mul_(16)


def test_a_layer_that_sat_a_pass_out_gets_a_fresh_scale():
    run_on_ranks(2, layers_that_sat_a_pass_out)


def one_all_reduce_and_one_byte():
    for reshards, gathers in ((True, 2), (False, 1)):
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
        for layer, recipe in zip(model, RECIPES * 2, strict=True):
            fully_shard(fp8dist.convert(layer, recipe), reshard_after_forward=reshards)
        fully_shard(model)
        for _ in range(3):
            with Wire() as wire:
                model(torch.randn(4, 64)).sum().backward()
            assert len(wire.of("all_reduce")) == 1
            assert wire.bytes_of("all_gather") == gathers * 8 * 64 * 64


def test_one_all_reduce_serves_all_layers_however_they_were_converted():
    run_on_ranks(2, one_all_reduce_and_one_byte)


def options_of_fully_shard():
    x = torch.randn(6, 256)
    for recipe in RECIPES:
        original = mlp(256, 258)
        expected = step(converted(original, recipe), x)
        for options in (
            {"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)},
            {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
        ):
            assert_close(step(sharded(original, recipe, **options), x), expected, 1e-4)

        model = sharded(original, recipe, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        actual = step(model, x.bfloat16())
        assert_close(actual, step(converted(original, recipe).bfloat16(), x.bfloat16()), 2**-8)
        assert (actual["output"].dtype, actual["0.weight"].dtype) == (torch.bfloat16, torch.float32)

        with torch.device("meta"):
            empty = mlp(256, 257)
        model = sharded(empty, recipe).to_empty(device="cpu")
        state = mlp(256, 257).state_dict()
        model.load_state_dict(
            {k: distribute_tensor(v, model[0].weight.device_mesh, [Shard(0)]) for k, v in state.items()}
        )
        with Wire() as wire:
            actual = step(model, x)
        assert wire.of("all_gather")[0].nbytes == 258 * 256 + 258 * 4
        assert_close(actual, step(converted(mlp(256, 257), recipe), x), 1e-4)


def test_column_shards_offload_mixed_precision_and_meta_init():
    run_on_ranks(2, options_of_fully_shard)


def accumulation():
    batches = torch.randn(3, 8, 32)
    for recipe in RECIPES:
        unsharded = converted(mlp(), recipe)
        for batch in batches:
            (unsharded(batch).square().sum() / 3).backward()
        model = sharded(mlp(), recipe)
        for index, batch in enumerate(batches):
            model.set_requires_gradient_sync(index == 2)
            (model(batch).square().sum() / 3).backward()
        assert_close(gradients(model), gradients(unsharded), 1e-4)

        model = sharded(mlp(), recipe)
        with Wire() as wire:
            fp8dist.accumulate_gradients(model, batches, lambda x, model=model: model(x).square().sum())
        assert len(wire.of("all_reduce")) == 1
        assert_close(gradients(model), gradients(unsharded), 1e-4)
        for each in (model.eval(), unsharded.eval()):
            each[0].weight.data.mul_(64)
        assert torch.equal(model(batches), unsharded(batches))

    norms = []
    for each in (sharded(mlp()), converted(mlp())):

        def doubling(x, each=each):
            each[2].weight.detach().mul_(2)
            return each(x).norm()

        norms.append(fp8dist.accumulate_gradients(each, batches, doubling))
    torch.testing.assert_close(*norms)


def test_gradient_accumulation():
    run_on_ranks(2, accumulation)


def evaluation(mode_name):
    mode, x = getattr(torch, mode_name), torch.randn(8, 32)
    for recipe in RECIPES:
        model, unsharded = sharded(mlp(), recipe), converted(mlp(), recipe)
        for index in range(3):
            with mode():
                output = model(x * 3**index)
            expected = step(unsharded, x * 3**index)
            assert torch.equal(output, expected["output"])
            assert_close(step(model, x * 3**index), expected, 1e-4)
        assert_close(*({**fp8dist.history_state_dict(m), "layout": x} for m in (model, unsharded)), 1e-6)


# On one rank, FSDP itself raises if its first forward pass is in inference mode.
@pytest.mark.parametrize(("mode", "world_size"), [("no_grad", 1), ("no_grad", 2), ("inference_mode", 2)])
def test_evaluation_before_and_between_steps(mode, world_size):
    run_on_ranks(world_size, evaluation, mode)


def bad_value_in_one_shard():
    for recipe in RECIPES:
        for bad in (math.inf, math.nan):
            model = sharded(mlp(), recipe)
            if dist.get_rank() == 1:
                model[2].weight.data.to_local()[0, 0] = bad
            output = model(torch.ones(4, 32)).detach()
            assert not output.isfinite().all()
            assert_same_on_all_ranks(output)


def test_inf_or_nan_in_one_shard_shows_on_every_rank():
    run_on_ranks(2, bad_value_in_one_shard)


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(33, 16), nn.Linear(16, 33)
        self.first, self.second, self.read = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.first.requires_grad_(False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return x, self.head(self.second(self.first(x)) + x @ self.read.weight * self.read.weight.abs().mean())


def ties_and_parents():
    original, tokens = ReadsWeight(), torch.arange(33)
    model, unsharded = converted(original), converted(original)
    for each in (model, unsharded):
        each.head.weight, each.second.weight = each.embedding.weight, each.first.weight
    fully_shard(model)
    for _ in range(2):
        outputs = [each(tokens) for each in (model, unsharded)]
        assert torch.equal(outputs[0][0], outputs[1][0])
        assert error(outputs[0][1], outputs[1][1]) < 0.03
        for _, logits in outputs:
            logits.square().sum().backward()
        assert_close(gradients(model), gradients(unsharded), 0.05)


def test_tied_and_frozen_weights_and_parents_that_read_them():
    run_on_ranks(2, ties_and_parents)


def extra_parameter():
    original, x = mlp(), torch.randn(4, 32)
    original[0].mask = nn.Parameter(torch.full((48, 32), 1e-6), requires_grad=False)
    assert torch.equal(sharded(original)(x), converted(original)(x))

    model = nn.ModuleDict({"head": fp8dist.ops.CrossEntropyHead(32, 48)})
    with pytest.raises(TypeError, match="is an FSDP shard"):
        fully_shard(nn.Sequential(model))[0].head(x, torch.arange(4))


def test_other_sharded_matrices_are_not_mistaken():
    run_on_ranks(2, extra_parameter)


def nothing_whole_is_kept(backend):
    for recipe in RECIPES:
        model, saved = sharded(mlp(256, 384), recipe), []
        for layer in model[::2] if backend else ():
            layer.forward = torch.compile(layer.forward, backend=backend, fullgraph=True)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t) or t, lambda t: t
        ):
            output = model(torch.randn(2, 256, requires_grad=True))
        inner = [getattr(t, "fp8", t) for t in saved]
        assert max(t.untyped_storage().nbytes() for t in inner) < 256 * 384 / 8
        output.sum().backward()
        torch.compiler.reset()


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_no_full_weight_stays_alive_until_backward(backend):
    run_on_ranks(2, nothing_whole_is_kept, backend, timeout=500)


def plain_state():
    model = sharded(mlp(hidden=33))
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, torch.randn(4, 32))
    optimizer.step()
    assert all(type(value.to_local()) is torch.Tensor for value in model.state_dict().values())
    buffer = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict(), model[0].weight.full_tensor()], buffer)
    assert b"fp8dist" not in buffer.getvalue()


def test_saved_state_does_not_mention_fp8dist():
    run_on_ranks(2, plain_state)


def own_groups_only():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    model, unsharded, x = converted(mlp(), "delayed"), converted(mlp(), "delayed"), torch.randn(4, 32)
    fully_shard(model[0], mesh=grid["a"])
    fully_shard(model[2], mesh=grid["b"])
    fully_shard(model, mesh=grid["a"])
    for _ in range(2):
        with Wire() as wire:
            model(x).sum().backward()
        assert [call.ranks for call in wire.of("all_reduce")] == [
            tuple(grid[axis].mesh.tolist()) for axis in "ab"
        ]
        unsharded(x).sum().backward()
    assert_close(gradients(model), gradients(unsharded), 1e-4)

    # Half the ranks train a model of their own, which the others know nothing of.
    if grid["a"].get_local_rank() == 0:
        step(sharded(mlp(), "delayed", mesh=grid["b"]), x)

    with pytest.raises(NotImplementedError, match="integer reshard_after_forward"):
        fully_shard(converted(mlp()), reshard_after_forward=2)


def test_layers_on_different_meshes():
    run_on_ranks(4, own_groups_only)


def refusals():
    model = fully_shard(mlp())
    for part in (model, model[0]):
        with pytest.raises(RuntimeError, match="call convert before fully_shard"):
            fp8dist.convert(part)
    with pytest.raises(NotImplementedError, match="is sharded"):
        fp8dist.freeze(sharded(mlp()))
    with pytest.raises(NotImplementedError):
        fully_shard(fp8dist.freeze(converted(mlp())))


def test_wrong_orders_are_refused():
    run_on_ranks(2, refusals)


def health_and_history(state):
    x = torch.randn(12, 32)
    model, unsharded = sharded(mlp(hidden=33), "delayed"), converted(mlp(hidden=33), "delayed")
    if state:
        fp8dist.load_history_state_dict(model, state)
        torch.testing.assert_close(
            fp8dist.history_state_dict(model)["0.amax_history"], state["0.amax_history"]
        )
    summaries = []
    for each, batch in ((model, x.chunk(dist.get_world_size())[dist.get_rank()]), (unsharded, x)):
        with fp8dist.record_health(each) as health:
            each(batch).sum().backward()
        summaries.append(health.summary())
    for layer, casts in summaries[1].items():
        assert {role: each["amax"] for role, each in summaries[0][layer].items()} == pytest.approx(
            {role: each["amax"] for role, each in casts.items()}
        )
    saved = copy.deepcopy(fp8dist.history_state_dict(model))
    assert saved["0.amax_history"][0, 0] == pytest.approx(x.abs().max(), rel=2**-7)
    return saved


def test_health_and_history_cover_all_ranks_and_load_on_another_number():
    state, _ = run_on_ranks(2, health_and_history, None)
    run_on_ranks(3, health_and_history, state)


def wrapped_from_outside():
    x = torch.randn(8, 32)
    for recipe in ("blockwise", "delayed"):
        original = nn.Sequential(mlp(), mlp(seed=1))
        model, unsharded = converted(original, recipe), converted(original, recipe)
        model[0] = checkpoint_wrapper(model[0])
        for module in (*model, model):
            fully_shard(module)
        compiled = torch.compile(model, backend="aot_eager")
        for index in range(3):
            actual, expected = step(compiled, x * 3**index), step(unsharded, x * 3**index)
            assert_close(dict(zip(expected, actual.values(), strict=True)), expected, 1e-4)


def test_the_checkpoint_wrapper_and_compiling_the_whole_sharded_model():
    run_on_ranks(2, wrapped_from_outside)
