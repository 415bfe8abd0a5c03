import copy

import pytest
import torch
from torch import nn

from fp8dist_train.optimizer import build_optimizer


@pytest.mark.parametrize("name", ["adamw", "adamw_bf16"])
def test_parameters_with_no_gradient_are_left_alone_as_pytorch_does(name):
    ours = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    ours[2].requires_grad_(False)
    theirs = copy.deepcopy(ours)
    optimizer = build_optimizer(ours, name, lr=0.01, weight_decay=0, max_grad_norm=None)
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.01, betas=(0.9, 0.95), weight_decay=0)
    assert len(optimizer.state) == 4
    for used in ([0], [], [0, 1], [1], [2]):
        x = torch.randn(4, 8)
        for model, its_optimizer in ((ours, optimizer), (theirs, reference)):
            for index in used:
                model[index].requires_grad_()(x).square().sum().backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)
