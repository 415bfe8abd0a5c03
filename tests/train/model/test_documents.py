"""A packed batch against its documents run alone."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh

import fp8dist
from benchmarks.cuda_path import cuda_path_on_cpu, modelled_attention
from fp8dist_train.architecture import Architecture
from fp8dist_train.batch import NOT_COUNTED, Batch
from fp8dist_train.model import Llama, documents
from fp8dist_train.parallelize import apply_tensor_parallel
from fp8dist_train.step import compute_gradients
from tests.library.triton_tools import interpret, needs_triton, reference
from tests.ranks import run_on_ranks

SHAPE = Architecture(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, ffn_dim=48, vocab_size=61, rope_theta=50)
SEQ_LEN = 16
LAYOUTS = [[[5, 1, 10], [16]], [[16], [16]], [[2] * 8, [7, 9]], [[3, 13], [8, 8]]]

lengths = st.sets(st.integers(1, SEQ_LEN - 1)).map(
    lambda cuts: torch.tensor([0, *sorted(cuts), SEQ_LEN]).diff().tolist()
)


def llama(**options):
    """PyTorch's initial weights are large enough for attention to matter."""
    torch.manual_seed(0)
    return Llama(SHAPE, **options)


def packed(layout, seed=0):
    """About a third of the labels do not count."""
    tokens, labels = torch.randint(
        61, (2, len(layout), SEQ_LEN), generator=torch.Generator().manual_seed(seed)
    )
    return Batch(tokens, labels.masked_fill(labels < 20, NOT_COUNTED), layout)


def gradients(model):
    return torch.cat([parameter.grad.flatten().double().cpu() for parameter in model.parameters()])


def one_by_one(model, batch):
    """The loss and the gradients, in float64, with each document as a batch of its own."""
    model, sizes = copy.deepcopy(model).double(), [size for row in batch.documents for size in row]
    logits = torch.cat([model(document[None])[0] for document in batch.tokens.flatten().split(sizes)])
    loss = F.cross_entropy(logits, batch.labels.flatten())
    loss.backward()
    return loss.item(), gradients(model)


def assert_as_if_alone(model, batch, tolerance, micro_batch=None):
    with reference():
        expected_loss, expected = one_by_one(llama(), batch)
    model.zero_grad()
    loss = compute_gradients(model, batch.to(model.norm.weight.device), micro_batch or len(batch))
    assert loss.item() == pytest.approx(expected_loss, rel=tolerance / 10)
    assert (gradients(model) - expected).norm() < tolerance * expected.norm()


@contextmanager
def flash_on_cpu():
    launches = Counter()
    with mock.patch.object(documents, "why_emulated", return_value=None), modelled_attention(launches):
        yield launches


@settings(max_examples=15)
@given(
    st.lists(lengths, min_size=2, max_size=2),
    st.sampled_from(["none", "feed_forward", "full"]),
    st.integers(1, 2),
)
def test_a_packed_batch_has_the_loss_and_gradients_of_its_documents_alone(layout, checkpointing, micro_batch):
    model = llama(activation_checkpointing=checkpointing)
    assert_as_if_alone(model, packed(layout), 1e-5, micro_batch=micro_batch)


def test_without_their_bounds_documents_see_each_other():
    batch, model = packed(LAYOUTS[2]), llama()
    compute_gradients(model, Batch(batch.tokens, batch.labels), 2)
    _, expected = one_by_one(llama(), batch)
    assert (gradients(model) - expected).norm() > 0.2 * expected.norm()


@given(st.lists(lengths, min_size=1, max_size=3))
def test_positions_restart(layout):
    batch = packed(layout)
    positions, _ = documents.locate(batch.bounds(), batch.tokens, 8, torch.float32)
    assert positions.tolist() == [[place for size in row for place in range(size)] for row in layout]


@pytest.mark.parametrize("layout", [[[16]], [[16], [15]], [[16], [0, 16]]])
def test_documents_must_fill_their_sequences(layout):
    with pytest.raises(ValueError, match="must fill"):
        Batch(*torch.zeros(2, 2, SEQ_LEN, dtype=torch.int64), layout)


@pytest.mark.each_torch
@pytest.mark.parametrize("checkpointing", ["none", "full"])
def test_variable_length_attention_compiles_once_for_any_number_of_documents(checkpointing):
    model = llama(activation_checkpointing=checkpointing).bfloat16()
    model.compile_blocks(is_tensor_parallel=False)
    counters.clear()
    with flash_on_cpu() as launches, torch.compiler.set_stance(force_backend="aot_eager"):
        for layout in LAYOUTS:
            assert_as_if_alone(model, packed(layout), 0.03)
    assert counters["stats"]["unique_graphs"] == 1
    assert launches["_flash_attention_backward"] == SHAPE.n_layers * len(LAYOUTS)


def _compiled_under_tensor_parallel():
    mesh = init_device_mesh("cpu", (2,))
    for dtype, checkpointing in ((torch.bfloat16, "full"), (torch.float32, "none")):
        model = fp8dist.convert(llama(activation_checkpointing=checkpointing).to(dtype))
        apply_tensor_parallel(model, mesh)
        model.compile_blocks(is_tensor_parallel=True)
        torch.compiler.reset()
        counters.clear()
        with flash_on_cpu(), torch.compiler.set_stance(force_backend="aot_eager"):
            for batch in map(packed, LAYOUTS[:3]):
                expected, _ = one_by_one(llama(), batch)
                assert compute_gradients(model, batch, 2).item() == pytest.approx(expected, rel=0.01)
        assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
@pytest.mark.each_torch
def test_so_do_tensor_parallel_blocks_and_the_mask():
    run_on_ranks(2, _compiled_under_tensor_parallel)


@pytest.mark.each_torch
@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_on_fake_cuda_tensors_attention_reads_no_value():
    """A fake tensor raises wherever a real one would make the host wait."""
    with FakeTensorMode(), torch.device("cuda"):
        tokens, bounds = torch.empty(2, SEQ_LEN, dtype=torch.int64), torch.empty(5, dtype=torch.int32)
        q, k, v = (torch.empty(2, SEQ_LEN, heads, 64, dtype=torch.bfloat16) for heads in (8, 2, 2))
        _, found = documents.locate(bounds, tokens, 64, torch.bfloat16)
        assert found.mask is None
        mixed = found.attend(q, k, v)
    assert (mixed.shape, mixed.dtype, mixed.device.type) == (q.shape, q.dtype, "cuda")


def test_a_whole_step_reads_no_value():
    with torch.device("meta"):
        model = fp8dist.convert(llama().bfloat16())
    loss = compute_gradients(model, packed(LAYOUTS[0]).to(torch.device("meta")), 1)
    assert loss.is_meta
    assert all(parameter.grad is not None for parameter in model.parameters())


def _through_the_kernels():
    with cuda_path_on_cpu() as calls:
        assert_as_if_alone(llama().bfloat16(), packed(LAYOUTS[0]), 0.03)
    assert calls.launches["rope_kernel"] == calls.launches["_flash_attention_forward"] == SHAPE.n_layers


@needs_triton
@pytest.mark.slow
def test_the_rope_kernel_takes_a_position_for_each_token():
    interpret(_through_the_kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_gpu(compiled):
    model = llama().to("cuda", torch.bfloat16)
    if compiled:
        model.compile_blocks(is_tensor_parallel=False)
    for layout in LAYOUTS:
        assert_as_if_alone(model, packed(layout), 0.03)
    batch = packed(LAYOUTS[0], seed=1).to(torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            compute_gradients(model, batch, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
