import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fp8dist import accumulate_gradients

from ...ranks import run_on_ranks
from ..helpers import assert_close, converted, each_recipe, error, mlp
from ..wire import gradients, whole


def by_hand(model, batches, loss_fn):
    losses = []
    for batch in batches:
        losses.append(loss_fn(batch) / len(batches))
        losses[-1].backward()
    return sum(losses).detach()


def train(accumulate, model, call=None):
    torch.manual_seed(1)
    optimizer, call = torch.optim.SGD(model.parameters(), 1.0), model if call is None else call
    losses = []
    for _ in range(2):
        losses.append(accumulate(model, torch.randn(3, 20, 32), lambda x: call(x).square().mean()))
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


@each_recipe
def test_the_result_is_that_of_a_loop(recipe):
    expected = train(by_hand, converted(mlp(), recipe))
    torch.testing.assert_close(train(accumulate_gradients, converted(mlp(), recipe)), expected)


def test_compiled():
    model = converted(mlp())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(train(accumulate_gradients, model, compiled), train(by_hand, converted(mlp())))


@pytest.mark.parametrize("route", ["optimizer", "in place", "forward hook"])
def test_a_weight_that_changes_between_micro_batches_is_cast_again(route):
    def model_that_changes():
        model = converted(mlp())
        weight = model[0].weight
        optimizer = torch.optim.AdamW([weight], 0.1, fused=True)

        def change(*_):
            optimizer.step() if route == "optimizer" else weight.detach().mul_(2)

        if route == "forward hook":
            model[0].register_forward_pre_hook(change)
        else:
            weight.register_post_accumulate_grad_hook(change)
        return model

    expected = train(by_hand, model_that_changes())
    torch.testing.assert_close(train(accumulate_gradients, model_that_changes()), expected)


def test_nothing_is_held_after_an_error():
    model, x = converted(mlp()), torch.randn(4, 32)
    with pytest.raises(ZeroDivisionError):
        accumulate_gradients(model, [x, x], lambda x: 1 / 0)
    model[2].weight.data.zero_()
    assert torch.equal(model(x), model[2].bias.expand(4, 32))
    with pytest.raises(ValueError, match="at least one"):
        accumulate_gradients(model, [], model)


class Classifier(nn.Linear):
    def forward(self, x, labels, **_):
        losses = F.cross_entropy(super().forward(x), labels, reduction="none")
        return (
            losses.sum() / (labels >= 0).sum()
            if self.by_hand
            else F.cross_entropy(super().forward(x), labels)
        )


def masked_batches(counts, seed=0):
    torch.manual_seed(seed)
    return [
        {"x": torch.randn(16, 8), "labels": torch.randint(5, (16,)).where(torch.arange(16) < count, -100)}
        for count in counts
    ]


def whole_batch(model, batches):
    loss = model(**{key: torch.cat([batch[key] for batch in batches]) for key in batches[0]})
    loss = getattr(loss, "loss", loss)
    loss.backward()
    return {"loss": loss} | gradients(model)


def accumulated(model, batches, **options):
    def loss_fn(batch):
        loss = model(**batch)
        return getattr(loss, "loss", loss)

    return {"loss": accumulate_gradients(model, batches, loss_fn, **options)} | gradients(model)


@given(st.lists(st.sampled_from([0, 2, 16]), min_size=1, max_size=5).filter(any), st.booleans())
def test_labels_weigh_as_their_counted_targets(counts, by_hand):
    model, batches = Classifier(8, 5), masked_batches(counts)
    model.by_hand = by_hand
    expected = whole_batch(copy.deepcopy(model), batches)
    assert_close(accumulated(copy.deepcopy(model), batches), expected, 1e-5)
    normalised = [batch | {"num_items_in_batch": 1} for batch in batches]
    assert_close(accumulated(model, normalised, weights=counts), expected, 1e-5)


def test_batches_with_their_own_count_weigh_alike():
    batches = [batch | {"num_items_in_batch": 9} for batch in masked_batches([2, 16])]
    losses = iter([1.0, 3.0])
    assert accumulate_gradients(mlp(), batches, lambda _: torch.tensor(next(losses), requires_grad=True)) == 2


def test_a_causal_model_does_not_count_first_labels():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(20, (3, 1, 16))
    batches = [
        {"input_ids": row, "labels": row.where(torch.arange(16) < n, -100)}
        for row, n in zip(ids, (16, 2, 1), strict=True)
    ]
    assert_close(accumulated(copy.deepcopy(model), batches), whole_batch(model, batches), 1e-4)


@pytest.mark.parametrize("weights", [[1], [1, -1], [1, math.nan], [[1], [2]]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights must be 2 numbers"):
        accumulate_gradients(mlp(), [0, 1], None, weights)


def long_sum(model, count, alike, sync=None):
    """A layer's weight gradient is the outer product of its input and its output's gradient."""
    torch.manual_seed(0)
    rows = (torch.randn(1 if alike else count, 1, 32).expand(count, 1, 32)).bfloat16()

    def loss_fn(index):
        if sync:
            sync(index == count - 1)
        return model(rows[index] * (1 + (dist.is_initialized() and dist.get_rank()))).sum()

    accumulate_gradients(model, range(count), loss_fn)
    exact = rows.double().mean(0).expand(8, 32) * (1.5 if dist.is_initialized() else 1)
    return error(whole(next(model.parameters()).grad), exact)


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("count", [16, 17, 33, 1000])
def test_any_number_of_bf16_gradients_sum_within_one_and_a_half_percent(count, alike):
    assert long_sum(nn.Linear(32, 8).bfloat16(), count, alike) < 0.015


def across_ranks():
    model, counts = Classifier(8, 5), [[16, 2], [0, 0]]
    model.by_hand = True
    expected = whole_batch(copy.deepcopy(model), masked_batches(counts[0]) + masked_batches(counts[1], 1))
    for wrap in (fully_shard, DistributedDataParallel):
        actual = accumulated(
            wrap(copy.deepcopy(model)), masked_batches(counts[dist.get_rank()], dist.get_rank())
        )
        assert_close(dict(zip(expected, actual.values(), strict=True)), expected, 1e-5)

    replicas = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replica", "shard"))
    for setting, mesh in (
        (None, None),
        ("set_requires_gradient_sync", None),
        ("set_requires_all_reduce", replicas),
    ):
        model = fully_shard(nn.Linear(32, 8).bfloat16(), mesh=mesh)
        assert long_sum(model, 150, True, setting and getattr(model, setting)) < 0.015, setting
    model = DistributedDataParallel(nn.Linear(32, 8).bfloat16())
    assert long_sum(model, 150, True, lambda last: setattr(model, "require_backward_grad_sync", last)) < 0.015


def test_the_mean_and_the_long_sum_span_data_parallel_ranks():
    run_on_ranks(2, across_ranks)
