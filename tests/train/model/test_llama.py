import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fp8dist.ops.rope import RotaryStage
from fp8dist.parallel.fusion import fused
from fp8dist_train.architecture import Architecture
from fp8dist_train.batch import Batch
from fp8dist_train.initialize import initialize_weights
from fp8dist_train.model import Block, Llama, rope
from fp8dist_train.optimizer import build_optimizer, lr_fraction
from fp8dist_train.step import compute_gradients, train_step

SHAPE = Architecture(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, ffn_dim=48, vocab_size=61)


def llama(**options):
    model = Llama(SHAPE, **options)
    initialize_weights(model, seed=0)
    return model


def some_tokens(seed=0):
    return torch.randint(61, (4, 13), generator=torch.Generator().manual_seed(seed))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 2), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.integers(1, 4))
def test_rope_is_multiplication_by_a_unit_complex_number(batch, length, kv_heads, group, pairs):
    shape = Architecture(n_heads=kv_heads * group, n_kv_heads=kv_heads, head_dim=2 * pairs, rope_theta=100)
    qkv = torch.randn(batch, length, kv_heads, group + 2, 2 * pairs, requires_grad=True)
    angles = torch.arange(length).view(-1, 1, 1, 1) / 100 ** (torch.arange(pairs) / pairs)
    turned = torch.complex(*qkv[..., :-1, :].chunk(2, dim=-1)) * torch.exp(1j * angles)
    expected = torch.cat([torch.cat([turned.real, turned.imag], dim=-1), qkv[..., -1:, :]], dim=-2)

    parts, _ = fused([RotaryStage(rope.rotation_table(shape, length, qkv.device), group)], qkv.flatten(2))
    actual = torch.cat([part.view(batch, length, kv_heads, -1, 2 * pairs) for part in parts], dim=-2)

    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(qkv)
    torch.testing.assert_close(*(torch.autograd.grad(out, qkv, upstream) for out in (actual, expected)))


def test_attention_does_not_keep_the_fused_projection_for_backward():
    block, projections, saved = Block(SHAPE), [], set()
    block.attention.qkv.register_forward_hook(lambda _, __, output: projections.append(output))

    def note(tensor):
        saved.add(tensor.untyped_storage().data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(torch.randn(2, 8, 32, requires_grad=True), rope.rotation_table(SHAPE, 8, torch.device("cpu")))
    assert saved
    assert projections[0].untyped_storage().data_ptr() not in saved


@pytest.mark.parametrize(("checkpointing", "micro_batch"), [("full", 4), ("feed_forward", 4), ("none", 1)])
def test_recomputation_and_accumulation_keep_the_gradients(checkpointing, micro_batch):
    plain, other = llama(), llama(activation_checkpointing=checkpointing)
    expected = plain(some_tokens()[:, :-1], some_tokens()[:, 1:])
    expected.backward()
    torch.testing.assert_close(
        compute_gradients(other, Batch.from_rows(some_tokens()), micro_batch), expected.detach()
    )
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (other, plain)))


def test_the_attention_chosen_for_hopper_compiles_to_one_graph():
    block, x = Block(SHAPE, "full"), torch.randn(2, 8, 32, requires_grad=True)
    rotations = rope.rotation_table(SHAPE, 8, x.device)
    expected = block(x, rotations)
    block.attention.prefer_cudnn = True
    actual = torch.compile(block, fullgraph=True, backend="aot_eager")(x, rotations)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (actual, expected)))


def test_a_step_is_clipping_and_then_pytorchs_adamw():
    ours, theirs = llama(), llama()
    optimizer = build_optimizer(ours, "adamw", lr=0.01, eps=1e-3, max_grad_norm=0.1)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim - 1)} for p in theirs.parameters()]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-3)
    for seed in range(3):
        tokens = some_tokens(seed)
        train_step(ours, optimizer, tokens, micro_batch=4)
        theirs(tokens[:, :-1], tokens[:, 1:]).backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        reference.step()
        reference.zero_grad()
        assert norm > 0.1
        torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["adamw", "adamw_bf16"])
def test_an_infinite_loss_with_finite_gradients_still_skips_the_update(name):
    model = llama()
    optimizer = build_optimizer(model, name, lr=0.01)
    model.register_forward_hook(lambda _, __, loss: loss + torch.inf)
    train_step(model, optimizer, some_tokens(), micro_batch=4)
    assert not optimizer.grad_norm.isfinite()
    torch.testing.assert_close(model.state_dict(), llama().state_dict(), rtol=0, atol=0)


def test_initial_weights_follow_the_seed_and_no_two_bands_repeat():
    shape = Architecture(dim=1024, n_layers=1, ffn_dim=16, head_dim=2, vocab_size=2048)
    first, second = Llama(shape), Llama(shape)
    initialize_weights(first, seed=1)
    initialize_weights(second, seed=2)
    rows = torch.cat([first.embedding.weight, first.head.weight, second.embedding.weight, second.head.weight])
    assert len(rows[:, :4].unique(dim=0)) == len(rows)
    assert rows.std().item() == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize(
    ("decay", "decay_fraction", "expected"),
    [
        ("linear", 1.0, [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ("linear", 0.5, [0.5, 1, 1, 1, 0.6, 0.2]),
        ("cosine", 1.0, [0.5, 1, 0.88284, 0.6, 0.31716, 0.2]),
        ("cosine", 0.0, [0.5, 1, 1, 1, 1, 1]),
        ("constant", 1.0, [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_schedule(decay, decay_fraction, expected):
    options = {"steps": 6, "warmup_steps": 2, "decay": decay, "decay_fraction": decay_fraction}
    actual = [lr_fraction(step, final_fraction=0.2, **options) for step in range(1, 7)]
    assert actual == pytest.approx(expected, abs=1e-5)
