import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import fp8dist
from benchmarks.sm90 import compiled_for_sm90
from fp8dist.ops import CrossEntropyHead
from fp8dist.ops.loss import softmax
from fp8dist.recipe import E4M3, E5M2
from tests.ranks import run_on_ranks

from ..helpers import error
from ..triton_tools import KernelLaunches, interpret, needs_triton, reference

RECIPES = [*fp8dist.RECIPES, fp8dist.Recipe(high_precision_weight_grad=True)]


def problem(tokens=(2, 19), dim=24, vocab=37, chunk=16, dtype=torch.float32, recipe=None, device="cpu"):
    torch.manual_seed(0)
    if device == "meta":
        head = CrossEntropyHead(dim, vocab, chunk, recipe, device, dtype)
        hidden = torch.empty(*tokens, dim, device=device, dtype=dtype, requires_grad=True)
        return head, hidden, torch.empty(tokens, device=device, dtype=torch.int64)
    head = CrossEntropyHead(dim, vocab, chunk, recipe).to(device, dtype)
    targets = torch.randint(vocab, tokens)
    targets.view(-1)[1::5] = -100
    return head, torch.randn(*tokens, dim).to(device, dtype).requires_grad_(), targets.to(device)


def exact(head, hidden, targets):
    hidden, weight = (tensor.detach().double().requires_grad_() for tensor in (hidden, head.weight))
    loss = F.cross_entropy(F.linear(hidden, weight).flatten(0, -2), targets.flatten())
    return loss, *torch.autograd.grad(3 * loss, (hidden, weight))


def results(head, hidden, targets):
    loss = head(hidden, targets)
    return loss, *torch.autograd.grad(3 * loss, (hidden, head.weight))


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        ours = ours.full_tensor() if isinstance(ours, DTensor) else ours
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs).norm() <= tolerance * theirs.norm()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    tokens=st.integers(1, 70),
    dim=st.integers(8, 40),
    vocab=st.integers(5, 300),
    chunk=st.integers(1, 80),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
)
def test_matches_float64(tokens, dim, vocab, chunk, dtype):
    case = problem((tokens,), dim, vocab, chunk, dtype)
    actual = results(*case)
    assert [tensor.dtype for tensor in actual] == [torch.promote_types(dtype, torch.float32), dtype, dtype]
    assert_near(actual, exact(*case), 0.01 if dtype.itemsize == 2 else 1e-5)


def test_many_chunks_do_not_lose_the_weight_gradient_to_bf16():
    head, hidden, targets = problem((2000,), chunk=2, dtype=torch.bfloat16)
    case = head, hidden.detach().abs().requires_grad_(), targets.zero_()
    assert_near(results(*case), exact(*case), 0.005)


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_rounds_the_gradients_and_not_the_loss(recipe):
    case = problem((150,), 136, 257, chunk=140, recipe=recipe)
    loss, hidden_error, weight_error = map(error, results(*case), exact(*case))
    assert loss < 1e-6
    assert 1e-4 < hidden_error < 0.01
    assert weight_error < 1e-5 if case[0].recipe.high_precision_weight_grad else 0.01 < weight_error < 0.03


@settings(max_examples=25)
@given(
    tokens=st.integers(1, 200),
    dim=st.integers(24, 40),
    vocab=st.integers(5, 300),
    chunk=st.integers(1, 40),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
)
def test_fp8_at_any_size(tokens, dim, vocab, chunk, dtype):
    case = problem((tokens,), dim, vocab, chunk, dtype, "rowwise")
    actual = results(*case)
    assert [tensor.dtype for tensor in actual] == [torch.promote_types(dtype, torch.float32), dtype, dtype]
    assert_near(actual, exact(*case), 0.05)


@pytest.mark.parametrize("recipe", [None, "rowwise"])
def test_confident_tokens_keep_their_gradients(recipe):
    """Their targets' probabilities round to 1 in fp32."""
    head, _, targets = problem((32,), dim=256, recipe=recipe)
    rows = head.weight.detach()[targets.clamp(min=0)]
    case = head, (19 * rows / rows.square().sum(1, keepdim=True)).requires_grad_(), targets
    expected = exact(*case)
    assert expected[0] < 1e-6
    assert_near(results(*case), expected, 0.05 if recipe else 1e-4)


def test_fp8_with_a_flat_softmax():
    """Equal probabilities all round the same way, so nothing averages out."""
    head, *_ = case = problem((64,), vocab=5000, recipe="rowwise")
    head.weight.data *= 1e-3
    actual, expected = results(*case), exact(*case)
    assert_near(actual, expected, 0.03)
    assert ((actual[2] - expected[2]).norm(dim=1) / expected[2].norm(dim=1)).max() < 0.13


def test_fp8_keeps_the_rows_of_rare_words():
    head, hidden, targets = case = problem((256,), 32, 400, 64, recipe="rowwise")
    hidden.data[:, 0], head.weight.data[:, 0] = 1, -torch.linspace(0, 15, 400)
    targets.clamp_(max=20)
    actual, expected = results(*case)[2], exact(*case)[2]
    sizes = expected.norm(dim=1)
    assert sizes.min() < 1e-6 * sizes.max()
    assert ((actual - expected).norm(dim=1) / sizes).max() < 0.1


def check_that_faults_show(recipe, device="cpu"):
    for value in (math.inf, math.nan):
        for place in ("hidden", "weight"):
            head, hidden, targets = case = problem((20,), recipe=recipe, device=device)
            (hidden if place == "hidden" else head.weight).data[2, 3] = value
            assert not any(result.isfinite().all() for result in results(*case))
    # Finite operands, of which one logit overflows: the target's, then another.
    for column in (0, 1):
        head, hidden, targets = case = problem((20,), recipe=recipe, device=device)
        hidden.data[:, 3], head.weight.data[:, 3] = 0, 0
        hidden.data[2, 3], head.weight.data[column, 3], targets[2] = 1e20, 1e20, 0
        assert not any(result.isfinite().all() for result in results(*case))


@pytest.mark.parametrize("recipe", [None, "rowwise"])
def test_inf_and_nan_reach_the_loss_and_both_gradients(recipe):
    check_that_faults_show(recipe)


def test_fp8_ignores_the_size_of_tokens_that_are_not_counted():
    _, hidden, targets = case = problem(recipe="rowwise")
    hidden.data[targets == -100] *= 1e8
    assert_near(results(*case), exact(*case), 0.04)


def test_fp8_gives_either_gradient_alone_and_again():
    head, hidden, targets = case = problem(recipe="rowwise")
    loss, *both = results(*case)
    for wanted, frozen, expected in zip((hidden, head.weight), (head.weight, hidden), both, strict=True):
        wanted.requires_grad_(), frozen.requires_grad_(False)
        tripled = 3 * head(hidden, targets)
        for _ in range(2):
            assert torch.equal(torch.autograd.grad(tripled, wanted, retain_graph=True)[0], expected)
    with torch.no_grad():
        torch.testing.assert_close(head(hidden, targets), loss)


def test_logits_autocast_no_grad_and_frozen_weight():
    head, hidden, targets = case = problem()
    expected = exact(*case)
    assert torch.equal(head(hidden), F.linear(hidden, head.weight))
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(results(*case), expected, 0.01)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_near([head(hidden, targets)], expected[:1], 1e-6)
    loss = head.requires_grad_(False)(hidden, targets)
    for _ in range(3):
        loss.backward(retain_graph=True)
    assert_near([hidden.grad], expected[1:2], 1e-5)


@pytest.mark.parametrize("recipe", [None, "rowwise"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_counted_target_gives_nan_and_zero_gradients_as_torch_does(tokens, recipe):
    head, hidden, targets = problem((tokens,), recipe=recipe)
    loss, *grads = results(head, hidden, targets.fill_(-100))
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("target", [37, -1])
def test_a_target_out_of_range_is_an_error(target):
    head, hidden, targets = problem()
    targets[1, 3] = target
    with pytest.raises(RuntimeError, match="expected 0 to 36"):
        head(hidden, targets)


def test_mismatched_arguments_are_refused():
    head, hidden, targets = problem()
    with pytest.raises(ValueError, match=r"shape \(2, 19\), got \(19, 2\)"):
        head(hidden, targets.t())
    with pytest.raises(TypeError, match="token ids"):
        head(hidden, targets.float())


def test_never_holds_more_than_a_chunk_of_logits():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    case = problem((200,), dim=8, vocab=500, chunk=16)
    with RecordSizes():
        results(*case)
    assert max(sizes) == 16 * 500


@pytest.mark.parametrize(
    ("backend", "recipe"),
    [("aot_eager", None), ("aot_eager", "rowwise"), pytest.param("inductor", None, marks=pytest.mark.slow)],
)
def test_compiles_once_for_any_number_of_tokens(backend, recipe):
    torch.compiler.reset()
    head, *_ = problem(recipe=recipe)
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((40, "default"), (70, "fail_on_recompile")):
        _, hidden, targets = problem((tokens,))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, hidden, targets), results(head, hidden, targets))
    with torch.no_grad():
        torch.testing.assert_close(compiled(hidden, targets), head(hidden, targets))
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(hidden, targets + 1000)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_with_the_weight_product_in_backward(backend):
    head, hidden, targets = case = problem(recipe="rowwise")
    compiled = torch.compile(head, fullgraph=True, backend=backend)
    torch.testing.assert_close(results(compiled, hidden, targets), results(*case))


@pytest.mark.parametrize("leaves_product", [False, True])
def test_the_compiler_is_told_the_true_shapes_and_strides(leaves_product):
    head, hidden, targets = problem((38,))
    operands = hidden.detach().t().contiguous().t(), head.weight.detach(), targets
    arguments = (*operands, [True, True], leaves_product, 0, 37, 16, True, True, "")
    torch.library.opcheck(torch.ops.fp8dist.summed_loss, arguments, test_utils="test_faketensor")


def _vocabulary_parallel():
    mesh = init_device_mesh("cpu", (3,))
    for vocab, recipe in ((37, None), (2, None), (37, "rowwise"), (2, "tensorwise")):  # 2: an empty shard
        for layout in (None, Replicate(), Shard(1)):
            head, hidden, targets = case = problem(vocab=vocab, recipe=recipe)
            expected, logits = exact(*case), head(hidden)
            head.weight = nn.Parameter(distribute_tensor(head.weight.detach(), mesh, [Shard(0)]))
            if layout is not None:
                hidden = distribute_tensor(hidden.detach(), mesh, [layout]).requires_grad_()
            actual = results(head, hidden, targets)
            assert_near(actual, expected, 0.05 if recipe else 1e-5)
            assert layout is None or actual[1].placements == (layout,)
            assert_near([head(hidden)], [logits], 1e-6)

    for recipe in (None, "rowwise"):
        head, hidden, targets = case = problem((2, 18), recipe=recipe)
        expected = exact(*case)
        head.weight = nn.Parameter(distribute_tensor(head.weight.detach(), mesh, [Shard(0)]))
        hidden = distribute_tensor(hidden.detach(), mesh, [Shard(1)]).requires_grad_()
        compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
        assert_near(results(compiled, hidden, targets), expected, 0.05 if recipe else 1e-5)
    with pytest.raises(RuntimeError, match="out of range"):
        head(hidden, targets + 37)


def test_vocabulary_parallel():
    run_on_ranks(3, _vocabulary_parallel)


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(37, 8), CrossEntropyHead(8, 37, chunk_tokens=4)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens[:, :-1]), tokens[:, 1:])


def _tied_under_fsdp():
    model, tokens = TiedModel(), torch.randint(37, (2, 11))
    weight = model.head.weight.detach().double().requires_grad_()
    F.cross_entropy((weight[tokens[:, :-1]] @ weight.t()).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    model(tokens[torch.distributed.get_rank()][None]).backward()
    assert_near([model.head.weight.grad], [weight.grad], 1e-5)


def test_tied_under_fsdp():
    run_on_ranks(2, _tied_under_fsdp)


def compare_kernels_with_definition(dtype, device="cpu"):
    def run(logits, targets):
        losses, chunk = softmax.losses_and_softmax(logits, targets, targets != -100, None)
        gradient = softmax.into_gradient(logits.clone(), chunk)
        return [tensor.cpu() for tensor in (losses, chunk.rest, gradient)]

    def cast(logits, targets):
        _, chunk = softmax.losses_and_softmax(logits, targets, targets != -100, None)
        straight = torch.empty_like(logits, dtype=E4M3)
        wider = logits.new_zeros(logits.shape[1], len(logits) + 32).to(E5M2)
        gain = torch.linspace(2**14, 2**15, len(logits)).to(logits.device)
        softmax.cast_gradient(logits, chunk, straight, wider[:, 16:-16], gain)
        return [tensor.cpu().float() for tensor in (straight, wider)]

    torch.manual_seed(0)
    for columns in (1, 257, 9000):
        logits = (torch.randn(6, columns) * 20).to(dtype)
        logits[0, 1:4500], logits[1, -1:] = -math.inf, math.nan
        targets = torch.tensor([0, 0, columns - 1, -100, columns + 3, -7])
        actual = run(logits.to(device), targets.to(device))
        with reference():
            torch.testing.assert_close(actual, run(logits, targets), equal_nan=True)

    logits, targets = (torch.randn(144, 272) * 3).to(dtype), torch.randint(-20, 290, (144,))
    targets[::7] = -100
    actual = cast(logits.to(device), targets.to(device))
    with reference():
        for ours, theirs in zip(actual, cast(logits, targets), strict=True):
            # The last bit of an exponential can decide a rounding, and sm89 rounds twice.
            assert (ours != theirs).float().mean() < 0.01
            torch.testing.assert_close(ours, theirs, rtol=0.25, atol=2**-9)

    for recipe, tokens, tolerance in ((None, 24, 0.01), ("rowwise", 24, 0.04), ("rowwise", 70, 0.04)):
        case = problem((tokens,), dtype=dtype, recipe=recipe, device=device)
        assert_near(results(*case), exact(*case), tolerance)


@needs_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_kernels_match_the_definition(dtype):
    interpret(compare_kernels_with_definition, dtype)


@needs_triton
def test_kernels_show_inf_and_nan():
    interpret(check_that_faults_show, "rowwise")


@needs_triton
@pytest.mark.parametrize("vocab", [128256, pytest.param(50257, marks=pytest.mark.slow)])
def test_kernels_compile_to_wide_loads_and_stores_with_no_spills(vocab):
    with compiled_for_sm90() as binaries:
        for recipe in ("rowwise", RECIPES[-1]):
            results(*problem((1001,), 2048, vocab, 4096, torch.bfloat16, recipe, "meta"))
    ours = [binary for binary in binaries if re.search("logit|hidden_gradient", binary.name)]
    assert len({binary.name for binary in ours}) == 4
    for binary in ours:
        ptx = binary.binary.asm["ptx"]
        assert binary.resources()[1] == 0
        assert re.search(r"ld\.global\.v4\.b32", ptx)
        assert not re.search(r"(max|min)\.NaN|(ld|st)\.global\S*\.b8", ptx)
        if "gradient" in binary.name:
            assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}


@needs_triton
def test_fp8_reads_the_logits_twice_and_writes_the_weight_gradient_once():
    tokens, dim, vocab = 16384, 2048, 128256
    outputs = []

    class Record(KernelLaunches):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            is_large = isinstance(result, torch.Tensor) and result.numel() >= vocab * dim
            if is_large and not func.is_view and "empty" not in func.name():
                outputs.append(func.name())
            return result

    case = problem((tokens,), dim, vocab, 4096, torch.bfloat16, "rowwise", "meta")
    with Record() as launches:
        results(*case)
    assert outputs == ["aten::mm"] * 4 + ["aten::_scaled_mm"]
    touched = [tensor for _, reads, writes in launches.calls for tensor in (*reads, *writes)]
    assert sum(t.nbytes for t in touched if t.numel() == 4096 * vocab) == (2 + 2 + 1 + 1) * tokens * vocab


@needs_triton
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_products_pass_the_cuda_checks(recipe):
    head, hidden, _ = case = problem((150,), 136, 257, 140, torch.bfloat16, recipe, "meta")
    assert [tensor.shape for tensor in results(*case)] == [(), hidden.shape, head.weight.shape]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_on_a_gpu(recipe):
    compare_kernels_with_definition(torch.bfloat16, "cuda")
    case = problem((1000,), 256, 5001, 384, torch.bfloat16, recipe, "cuda")
    assert_near(results(*case), exact(*case), 0.04 if recipe else 0.01)
    assert all(map(torch.equal, results(*case), results(*case)))
    check_that_faults_show(recipe, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1000, 20000])
def test_fp8_never_waits_for_the_gpu_and_reaches_past_two_gigabytes(tokens):
    head, hidden, targets = case = problem((tokens,), 256, 151936, 4096, torch.bfloat16, "rowwise", "cuda")
    results(*case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = results(*case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    head.recipe = None
    assert_near(actual, results(head, hidden, targets), 0.04)


def test_fp8_keeps_the_tail_of_a_large_vocabulary():
    """With rows that share a component, lost probability shows in the hidden gradient."""
    weight, hidden = 0.1 * (torch.randn(128256, 16) + 3 * torch.randn(16)), 4 * torch.randn(16, 16)
    targets, grads = torch.randint(128256, (16,)), []
    for recipe in (None, "rowwise"):
        head = CrossEntropyHead(16, 128256, recipe=recipe)
        head.weight.data.copy_(weight)
        grads += torch.autograd.grad(head(hidden.requires_grad_(), targets), hidden)
    assert (grads[1] - grads[0]).norm() < 0.15 * grads[0].norm()


@pytest.mark.parametrize("counted", [0, 9])
def test_the_sum(counted):
    head, hidden = CrossEntropyHead(8, 11, chunk_tokens=4), torch.randn(12, 8, requires_grad=True)
    targets = torch.randint(11, (12,)).where(torch.arange(12) < counted, -100)
    losses = head(hidden, targets, "sum"), F.cross_entropy(head(hidden), targets, reduction="sum")
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss, (hidden, head.weight))) for loss in losses)
    )
