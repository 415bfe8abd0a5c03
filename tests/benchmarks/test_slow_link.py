import subprocess

import pytest
import torch
import torch.distributed as dist

from benchmarks.link_rank import RingReduceScatter, Run
from benchmarks.namespaces import two_nodes
from benchmarks.slow_link import run_ranks, vanishing_rate
from tests.ranks import run_on_ranks

SHAPE = {"dim": 256, "n_layers": 1, "n_heads": 4, "vocab_size": 16}


def _ring():
    everyone, shard = torch.randn(3, 15), torch.empty(5)
    RingReduceScatter()(shard, everyone[dist.get_rank()], dist.group.WORLD, dist.ReduceOp.AVG)
    torch.testing.assert_close(shard, everyone.mean(0).view(3, 5)[dist.get_rank()])


def test_the_baselines_ring_reduces():
    run_on_ranks(3, _ring)


def test_vanishing_rate():
    assert vanishing_rate([1, 10, 1000], [3, 2.1, 0.525]) == "100"
    assert vanishing_rate([1, 10], [3, 2]) == "above 10"


@pytest.mark.slow
def test_two_hops_put_fewer_bytes_between_nodes():
    try:
        with two_nodes():
            pass
    except (subprocess.CalledProcessError, FileNotFoundError):
        pytest.skip("network namespaces take root and iproute2")
    runs = [Run("fp8dist rowwise", reduction) for reduction in ("fp32", "fp8 flat", "fp8")]
    results = run_ranks(4, runs, SHAPE, rates=[1000], rounds=1)
    measured = [result["link_bytes"] / result["parameters"] for result in results.values()]
    # Two ring gathers of a byte cross 1.5 times each. Then 4 bytes 1.5 times, or a byte twice, or once.
    assert measured == pytest.approx([3 + 6, 3 + 2, 3 + 1], rel=0.05)
