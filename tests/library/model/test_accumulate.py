from unittest import mock

import pytest
import torch

from fp8dist import accumulate_gradients
from fp8dist.layers import caster

from ..helpers import converted, each_recipe, mlp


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
