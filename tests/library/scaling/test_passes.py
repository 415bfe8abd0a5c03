"""Delayed scaling where passes overlap, get no gradient, or differ between replicas."""

import pytest
import torch
import torch._functorch.config
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fp8dist

from ...ranks import run_on_ranks
from ..helpers import assert_close, converted, error, mlp
from ..wire import Wire, assert_same_on_all_ranks, gradients


def one_forward_one_backward(model, call):
    optimizer, results = torch.optim.SGD(model.parameters(), 0.0), {}
    for step in range(3):
        torch.manual_seed(step)
        outputs = []
        for index in range(8):
            if index < 6:
                outputs.append(call((torch.randn(8, 32) * 4.0 ** (index + 3 * step)).requires_grad_()))
            if index >= 2:
                outputs.pop(0).sin().sum().backward()
        results |= {(step, name): grad for name, grad in gradients(model).items()}
        optimizer.step()
        optimizer.zero_grad()
    return results | {"history": fp8dist.history_state_dict(model)["0.amax_history"]}


@pytest.mark.parametrize("kind", ["eager", "reentrant", "around compiled", "inside compiled"])
def test_recomputation_finds_the_scales_of_its_own_pass(kind):
    plain, model = converted(mlp(), "delayed"), converted(mlp(), "delayed")
    inner = torch.compile(model, backend="aot_eager") if kind == "around compiled" else model

    def call(x):
        return checkpoint(inner, x, use_reentrant=kind == "reentrant")

    actual = one_forward_one_backward(
        model, torch.compile(call, backend="aot_eager") if kind == "inside compiled" else call
    )
    assert_close(actual, one_forward_one_backward(plain, plain), 0)
    assert actual["history"].count_nonzero() == 6


def frozen(model, x):
    return model[1:](model[0].requires_grad_(False)(x))


def detached(model, x):
    return model[1:](model[0](x).detach())


def without_grad(model, x):
    with torch.no_grad():
        x = model[0](x)
    return model[1:](x)


def abandoned(model, x):
    model(x)
    return model(x)


def kept(model, x):
    if not hasattr(model, "kept"):
        model.kept = model(x)
    return model(x)


def kept_until_the_next(model, x):
    model.kept = model(x)
    return model(x)


def with_saliency(model, x):
    output = model(x := x.clone().requires_grad_())
    torch.autograd.grad(output.sum(), x, retain_graph=True)
    return output


def zero_gradient(model, x):
    hidden = model[0](x)
    return model[1:](hidden.detach() + 0 * hidden)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "call",
    [frozen, detached, without_grad, abandoned, kept, kept_until_the_next, with_saliency, zero_gradient],
)
@torch._functorch.config.patch(donated_buffer=False)
def test_a_history_never_stands_still(call, compiles):
    plain = mlp()
    model, x = converted(plain, "delayed"), torch.randn(8, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    if compiles:
        model[0].compile(backend="aot_eager")
    for step in range(60):
        output = model(x) if step < 2 else call(model, x := x * 1.035)
        assert error(output, plain(x)) < 0.1, step
        output.sum().backward()
        if compiles and call is detached:
            optimizer.step()
    assert error(model.requires_grad_()(x), plain(x)) < 0.1 or call is without_grad


@pytest.mark.parametrize("compiles", [False, True])
def test_only_a_pass_that_reaches_the_weights_is_a_step(compiles):
    model, x = converted(mlp(), "delayed"), torch.ones(8, 32, requires_grad=True)
    call = torch.compile(model, backend="aot_eager") if compiles else model
    torch.autograd.grad(call(x * 1e20).sum(), x)
    torch.autograd.grad(call(x * 2).sum(), list(model.parameters()))
    call(x * 4).sum().backward(inputs=list(model.parameters()))
    assert fp8dist.history_state_dict(model)["0.amax_history"][0, :3].tolist() == [4, 2, 0]


def replicas_evaluate_unequally():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    model, replica = converted(mlp(), "delayed"), mesh["replica"].get_local_rank()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    x = torch.randn(8, 32) * 4.0 ** dist.get_rank()
    for mode, counts in ((False, (3, 2)), (True, (0, 2)), (True, (1, 0))):
        with Wire() as wire:
            fp8dist.accumulate_gradients(model.train(), [x, x, x], lambda x: model(x).sum())
        amaxes = [call for call in wire.of("all_reduce") if call.dtype == torch.bfloat16]
        assert len(amaxes) == 2
        with torch.no_grad():
            for _ in range(counts[replica]):
                model.train(mode)(x)
        model.reshard()
        dist.barrier()
    assert_same_on_all_ranks(model[0].cast_input(x).scale)
    assert_same_on_all_ranks(fp8dist.history_state_dict(model)["2.amax_history"])


def test_replicas_share_amaxes_only_where_they_share_gradients():
    run_on_ranks(4, replicas_evaluate_unequally, timeout=120)


class Branches(nn.Sequential):
    def forward(self, x, which):
        return self[which](x).sum() + 0 * sum(p.sum() for p in self[1 - which].parameters())


def ranks_take_other_branches():
    model = fully_shard(converted(Branches(nn.Linear(8, 8), nn.Linear(8, 8)), "delayed"))
    for _ in range(3):
        model(torch.full((2, 8), dist.get_rank() + 1.0), dist.get_rank()).backward()
    state = fp8dist.history_state_dict(model)
    assert [state[f"{i}.amax_history"][0, :4].tolist() for i in (0, 1)] == [[1, 1, 1, 0], [2, 2, 2, 0]]


class Deep(nn.Sequential):
    def forward(self, x, depth):
        for layer in list(self)[:depth]:
            x = checkpoint(layer, x, use_reentrant=True)
        return x.sum() + 0 * sum(p.sum() for layer in list(self)[depth:] for p in layer.parameters())


def replicas_run_other_layers():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replica", "shard"))
    for depths, has_units in (((0, 3), False), ((2, 3), False), ((3, 3), True)):
        model = converted(Deep(*(nn.Linear(8, 8) for _ in range(3))), "delayed")
        for module in (*model[:2], model) if has_units else (model,):
            fully_shard(module, mesh=mesh)
        with Wire() as wire:
            model(torch.randn(2, 8, requires_grad=True), depths[dist.get_rank()]).backward()
        assert [call.dtype for call in wire.of("all_reduce")].count(torch.bfloat16) == 1


def test_replicas_need_not_run_the_same_layers():
    run_on_ranks(2, replicas_run_other_layers, timeout=120)


def test_ranks_need_not_use_the_same_layers():
    run_on_ranks(2, ranks_take_other_branches)
