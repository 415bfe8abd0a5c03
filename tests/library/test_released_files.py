"""State that release 0.1.0, commit cf7bad0, saved, with what that release computed from it."""

from pathlib import Path

import torch
from torch import nn

import fp8dist

from .helpers import each_recipe

SAVED = torch.load(Path(__file__).parent / "fixtures" / "0.1.0.pt")


def model(recipe):
    return fp8dist.convert(nn.Sequential(nn.Linear(130, 6), nn.GELU(), nn.Linear(6, 4)), recipe)


@each_recipe
def test_frozen_weights_load_whole(recipe):
    frozen, saved = fp8dist.freeze(model(recipe)), SAVED["frozen"][recipe]
    frozen.load_state_dict(saved["state"])
    torch.testing.assert_close(frozen(SAVED["input"]), saved["output"])
    torch.testing.assert_close(frozen.state_dict(), saved["state"], rtol=0, atol=0)


def test_training_resumes_from_a_history_and_an_optimizer():
    resumed, saved = model("delayed"), SAVED["training"]
    optimizer = fp8dist.AdamW(resumed.parameters(), max_grad_norm=1)
    resumed.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    fp8dist.load_history_state_dict(resumed, saved["history"])
    # Large enough to saturate, as it does only under the saved history.
    resumed(SAVED["input"] * 16).square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(resumed.state_dict(), saved["next"])
