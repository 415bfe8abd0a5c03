import copy
import io
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import fp8dist
from benchmarks.sm90 import compiled_for_sm90
from fp8dist._torch.dtensors import local_shard
from fp8dist.optim import update
from tests.ranks import run_on_ranks

from ..triton_tools import interpret, needs_triton, reference

DTYPES = [torch.bfloat16, torch.float32]


def parameters(dtype, shapes=((33, 7), (5,), (0, 3), ()), device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def train(optimizer, steps, scale=1.0):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                grad = (torch.randn(parameter.shape, generator=generator) * scale).bfloat16()
                parameter.grad = grad.to(parameter)
        optimizer.step()


def snapshot(optimizer):
    tensors = [t for parameter, state in optimizer.state.items() for t in (parameter, *state.values())]
    return [local_shard(tensor).detach().cpu().clone() for tensor in tensors]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    betas=st.tuples(st.floats(0, 0.95), st.floats(0.9, 0.999)),
    weight_decay=st.sampled_from([0.0, 0.5]),
    eps=st.sampled_from([1e-8, 1e-2]),
    scale=st.sampled_from([1e-3, 1.0, 1e6]),
    limit=st.sampled_from([None, 0.5]),
)
def test_follows_float64_adamw_with_groups_and_a_scheduler(betas, weight_decay, eps, scale, limit):
    ours = parameters(torch.float32)
    exact = [nn.Parameter(parameter.detach().double()) for parameter in ours]
    start = torch.cat([parameter.detach().flatten() for parameter in exact])
    options = {"lr": 0.01, "betas": betas, "eps": eps, "weight_decay": weight_decay}

    def groups(tensors):
        return [{"params": tensors[:1]}, {"params": tensors[1:], "lr": 0.03, "weight_decay": 0.0}]

    optimizer = fp8dist.AdamW(groups(ours), max_grad_norm=limit, **options)
    judge, norms = torch.optim.AdamW(groups(exact), **options), []
    judge.register_step_pre_hook(lambda *_: norms.append(nn.utils.clip_grad_norm_(exact, limit or math.inf)))
    for each in (optimizer, judge):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(each, 0.8)
        for step in range(8):
            train(each, [step], scale * (1 + step % 3))
            scheduler.step()
    moved, expected = (
        torch.cat([p.detach().flatten() for p in tensors]) - start for tensors in (ours, exact)
    )
    assert (moved - expected).norm() < 0.01 * expected.norm()
    assert optimizer.grad_norm.item() == pytest.approx(norms[-1].item(), rel=1e-5)


def test_updates_far_below_one_bf16_step_add_up():
    weight = nn.Parameter(torch.ones(20000, dtype=torch.bfloat16))
    optimizer = fp8dist.AdamW([weight], lr=2e-5, weight_decay=0)  # a 200th of the gap below 1
    weight.grad = torch.ones_like(weight)
    for _ in range(300):
        optimizer.step()
    moved = 1 - weight.detach().double()
    assert moved.mean().item() == pytest.approx(300 * 2e-5, rel=0.02)
    # The variance of independent roundings; noise that repeated between steps would give far more.
    assert moved.var().item() == pytest.approx(300 * 2e-5 * 2**-8, rel=0.1)


def test_the_second_moment_decays():
    weight = nn.Parameter(torch.ones(5000, dtype=torch.bfloat16))
    optimizer = fp8dist.AdamW([weight], betas=(0.9, 0.999))
    second_moment = optimizer.state_of(weight)["exp_avg_sq"].fill_(1)
    weight.grad = torch.zeros_like(weight)
    for _ in range(300):
        optimizer.step()
    assert second_moment.double().mean().item() == pytest.approx(0.999**300, rel=0.003)


def test_rounding_keeps_what_is_not_finite():
    values = torch.tensor([0x7FFFFFFF, 0x7F800000, -0x800000], dtype=torch.int32).view(torch.float32)
    rounded = update.round_stochastically(values, torch.tensor(0xFFFF, dtype=torch.int32))
    assert rounded[0].isnan()
    assert rounded[1:].tolist() == [math.inf, -math.inf]


def test_eight_bytes_a_parameter():
    (weight,) = parameters(torch.bfloat16, [(256, 256)])
    optimizer = fp8dist.AdamW([weight])
    train(optimizer, [0])
    assert sum(tensor.nbytes for tensor in [*snapshot(optimizer), weight.grad]) / weight.numel() < 8.001


def skip_a_bad_step(bad):
    skipping, straight = (fp8dist.AdamW(parameters(torch.bfloat16)) for _ in range(2))
    train(skipping, [0])
    skipping.param_groups[0]["params"][1].grad[2] = bad
    skipping.step()
    assert not skipping.grad_norm.isfinite()
    train(skipping, [1])
    train(straight, [0, 1])
    assert_identical(snapshot(skipping), snapshot(straight))


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_non_finite_gradient_changes_nothing(bad, on_host, monkeypatch):
    monkeypatch.setattr(update, "has_no_data", lambda tensor: not on_host)
    skip_a_bad_step(bad)


@pytest.mark.parametrize("dtype", DTYPES)
def test_resumes_bit_for_bit(dtype):
    first = fp8dist.AdamW(parameters(dtype), lr=0.01, max_grad_norm=1)
    train(first, range(3))
    file = io.BytesIO()
    torch.save([first.param_groups[0]["params"], first.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    resumed, copied = fp8dist.AdamW(weights, max_grad_norm=1), copy.deepcopy(first)
    resumed.load_state_dict(state)
    for optimizer in (first, resumed, copied):
        train(optimizer, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(first))
    assert_identical(snapshot(copied), snapshot(first))


def test_takes_over_from_torch_adamw_and_refuses_other_state():
    theirs = torch.optim.AdamW(parameters(torch.float32))
    train(theirs, range(3))
    ours = fp8dist.AdamW(copy.deepcopy(theirs.param_groups[0]["params"]))
    ours.load_state_dict(theirs.state_dict())
    for optimizer in (ours, theirs):
        train(optimizer, [3])
    torch.testing.assert_close(
        ours.param_groups[0]["params"], theirs.param_groups[0]["params"], atol=2e-5, rtol=0
    )

    before = snapshot(ours)
    with pytest.raises(ValueError, match=r"of shape \(1,\), expected of shape \(33, 7\)"):
        ours.load_state_dict(fp8dist.AdamW(parameters(torch.float32, [(1,)] * 4)).state_dict())
    assert_identical(snapshot(ours), before)


def test_strided_frozen_and_unused_parameters():
    dense, unused, frozen = parameters(torch.bfloat16, [(6, 4)] * 3)
    strided, before = nn.Parameter(dense.detach().t().contiguous().t()), unused.detach().clone()
    dense.grad, strided.grad = torch.ones_like(dense), torch.ones_like(strided)
    optimizer = fp8dist.AdamW([strided, unused, frozen.requires_grad_(False)], lr=0.1)
    optimizer.step()
    fp8dist.AdamW([dense], lr=0.1).step()
    assert torch.equal(strided, dense)
    assert torch.equal(unused, before)
    assert frozen not in optimizer.state


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": 0}, {"weight_decay": math.nan}, {"max_grad_norm": 0}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fp8dist.AdamW(parameters(torch.float32), **options)


def test_float16_is_refused():
    with pytest.raises(TypeError, match="float16"):
        fp8dist.AdamW(parameters(torch.float16))


def _step_on_mixed_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layouts = [
        (mesh, [Shard(0), Shard(1)]),
        (mesh, [Replicate(), Shard(0)]),
        (mesh["dp"], [Shard(0)]),
        (mesh["tp"], [Shard(0)]),  # one row: an empty shard
        (mesh["tp"], [Replicate()]),
    ]
    shapes = [(33, 65), (64, 64), (33, 64), (1, 64), (512,), (512,)]
    for dtype in DTYPES:
        whole = parameters(dtype, shapes)
        whole[1].data.fill_(1)
        unsharded = fp8dist.AdamW(whole, lr=0.01, eps=1e-3, max_grad_norm=1)
        split = [
            distribute_tensor(p.detach().clone(), *layout) for p, layout in zip(whole, layouts, strict=False)
        ]
        split = [nn.Parameter(tensor) for tensor in (*split, whole[-1].detach().clone())]
        optimizer = fp8dist.AdamW(split, lr=0.01, eps=1e-3, max_grad_norm=1)
        for step in range(3):
            train(unsharded, [step])
            for parameter, source, layout in zip(split, whole, layouts, strict=False):
                parameter.grad = distribute_tensor(source.grad, *layout)
            split[4].grad = DTensor.from_local(whole[4].grad / 2, mesh["tp"], [Partial()])
            split[5].grad = whole[5].grad
            optimizer.step()
        exact_norm = torch.cat([p.grad.double().flatten() for p in whole]).norm()
        assert optimizer.grad_norm.item() == pytest.approx(exact_norm.item(), rel=1e-5)
        gathered = [p.full_tensor() if isinstance(p, DTensor) else p for p in split]
        if dtype == torch.float32:
            torch.testing.assert_close(gathered, whole, rtol=0, atol=3e-4)

        before = snapshot(optimizer)
        if torch.distributed.get_rank() == 3:
            local_shard(split[0].grad)[0, 0] = math.nan
        optimizer.step()
        assert_identical(snapshot(optimizer), before)
        yield [tensor.detach() for tensor in gathered]


def _mixed_meshes():
    return list(_step_on_mixed_meshes())


def test_mixed_meshes_match_one_process_and_replicas_stay_identical():
    first, *others = run_on_ranks(4, _mixed_meshes)
    for other in others:
        assert_identical(other, first)


def _sharded_model(mesh, tp_mesh=None):
    torch.manual_seed(0)
    model = fp8dist.convert(nn.Sequential(nn.Linear(16, 36), nn.Linear(36, 3)).bfloat16())
    if tp_mesh is not None:
        parallelize_module(model, tp_mesh, {"0": fp8dist.ColwiseParallel(), "1": fp8dist.RowwiseParallel()})
    fully_shard(model, mesh=mesh)
    return model, fp8dist.AdamW(model.parameters(), lr=0.01, max_grad_norm=1)


def _resume_and_reshard(folder):
    def fit(model, optimizer):
        for seed in range(2):
            inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(seed)).bfloat16()
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def state_of(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    def loaded(pair):
        state = state_of(pair)
        assert all(entry["step"] == 0 for entry in state["optimizer"]["state"].values())
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return pair

    def whole_state(optimizer):
        tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
        return [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]

    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    original = _sharded_model(grid["dp"], grid["tp"])
    fit(*original)
    dcp.save(state_of(original), checkpoint_id=folder)
    for mesh in (grid, init_device_mesh("cpu", (4,))):
        resharded = loaded(_sharded_model(mesh))
        assert_identical(whole_state(resharded[1]), whole_state(original[1]))
        fit(*resharded)
    resumed = loaded(_sharded_model(grid["dp"], grid["tp"]))
    fit(*original)
    fit(*resumed)
    assert_identical(snapshot(resumed[1]), snapshot(original[1]))


def test_resumes_and_reshards_through_dcp(tmp_path):
    run_on_ranks(4, _resume_and_reshard, str(tmp_path))


def compare_kernel_with_definition(dtype, device="cpu"):
    def run(device):
        weights = parameters(dtype, [(70001,), (33, 7), (0,), (1,)], device)
        optimizer = fp8dist.AdamW(weights, lr=0.01, weight_decay=0.1, max_grad_norm=1)
        train(optimizer, range(2))
        return snapshot(optimizer)

    actual = run(device)
    with reference():
        expected = run("cpu")
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=1e-4)
    # Fused multiply-adds move the last fp32 bit, which seldom changes a rounding. Other noise would.
    rounded = [(a != b).flatten() for a, b in zip(actual, expected, strict=True) if a.dtype == torch.bfloat16]
    assert torch.cat(rounded).float().mean() < 1e-3


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernel_matches_the_definition(dtype):
    interpret(compare_kernel_with_definition, dtype)


@needs_triton
def test_kernel_skips_a_non_finite_step():
    interpret(skip_a_bad_step, math.nan)


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernel_compiles_and_the_host_reads_nothing(dtype):
    optimizer = fp8dist.AdamW(parameters(dtype, [(64, 64)], "meta"), max_grad_norm=1)
    with compiled_for_sm90() as binaries:
        train(optimizer, [0])  # reading a meta tensor's value would raise
    assert len(binaries) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_gpu(dtype):
    compare_kernel_with_definition(dtype, "cuda")
    optimizer = fp8dist.AdamW(parameters(dtype, device="cuda"), max_grad_norm=1)
    train(optimizer, [0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _parameters_swapped_for_shards():
    """As accelerate does."""
    results = []
    for kind in (fp8dist.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        model = fp8dist.convert(nn.Linear(16, 8))
        optimizer = kind(model.parameters(), lr=0.01, fused=True)
        assert not optimizer.state
        optimizer.state_dict()
        optimizer.param_groups[0]["params"] = list(fully_shard(model).parameters())
        for _ in range(2):
            model(torch.randn(4, 16)).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert list(map(id, optimizer.state)) == list(map(id, model.parameters()))
        assert [int(state["step"]) for state in optimizer.state.values()] == [2, 2]
        results.append(model.weight.full_tensor())
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


def test_the_state_follows_the_parameter_groups_as_pytorchs_does():
    run_on_ranks(2, _parameters_swapped_for_shards)


def test_a_checkpoint_loads_in_place_before_the_first_step():
    first, second = (fp8dist.AdamW(parameters(torch.float32)) for _ in range(2))
    train(first, range(3))
    for index, entry in second.state_dict()["state"].items():
        for name, tensor in entry.items():
            tensor.copy_(first.state_dict()["state"][index][name])
    assert_identical(*(list(each.state.values()) for each in (first, second)))
