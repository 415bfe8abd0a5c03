import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from fp8dist.cast.hardware import why_emulated

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("FP8DIST_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        reason = why_emulated(torch.device("cuda")) if torch.cuda.is_available() else "there is no GPU"
        if reason:
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
