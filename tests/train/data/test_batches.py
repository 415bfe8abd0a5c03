import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8dist_train.data import Batches, DataError
from fp8dist_train.data.order import Mixture, shuffled

from .conftest import packed_bytes

TEXT = "".join(f"{number:04d}" for number in range(60))


def batches(corpus, **changes):
    defaults = {"seq_len": 4, "global_batch": 4, "seed": 1, "dp_rank": 0, "dp_size": 1, "vocab_size": 257}
    return Batches(corpus, **defaults | changes)


@pytest.fixture
def corpus(prepared, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "held.txt").write_text(TEXT[::-1])
    return prepared(tmp_path / "a.txt", validation_path=str(tmp_path / "held.txt"))


def test_each_epoch_holds_every_sample_once_while_the_ranks_change(corpus):
    rows = []
    for step, size in zip(range(30), itertools.cycle([2, 4, 1])):
        together = torch.cat(
            [batches(corpus, dp_rank=rank, dp_size=size).rows_at(step) for rank in range(size)]
        )
        assert torch.equal(together, batches(corpus).rows_at(step))
        rows += together.tolist()
    tokens = packed_bytes(TEXT)
    expected = [tokens[start : start + 5] for start in range(0, 240, 4)]
    assert sorted(rows[:60]) == sorted(rows[60:]) == expected
    assert expected != rows[:60] != rows[60:]


def test_the_seed_orders_training_but_not_validation(corpus):
    assert not torch.equal(batches(corpus).rows_at(0), batches(corpus, seed=2).rows_at(0))
    held_out = batches(corpus, split="validation").rows_at(0)
    assert torch.equal(held_out, batches(corpus, split="validation", seed=2).rows_at(0))
    assert all(bytes(row[:4].tolist()).decode() in TEXT[::-1] for row in held_out)


def test_prefetch_gives_the_same_batches(corpus):
    loader = batches(corpus)
    for step, batch in zip(range(7, 30), loader.prefetch(7), strict=False):
        assert batch.tokens.dtype == torch.int64
        assert torch.equal(batch.tokens, loader.rows_at(step)[:, :-1])
        assert torch.equal(batch.labels, loader.rows_at(step)[:, 1:])


def test_sources_mix_by_weight(prepared, tmp_path):
    for letter in "ab":
        (tmp_path / f"{letter}.txt").write_text(letter * 50)
    corpus = prepared(
        sources=[{"path": str(tmp_path / "a.txt"), "weight": 3}, {"path": str(tmp_path / "b.txt")}]
    )
    for step in (0, 10**12):
        assert sorted(batches(corpus).rows_at(step)[:, 0].tolist()) == list(b"aaab")
    with pytest.raises(DataError, match="no validation data"):
        batches(corpus, split="validation")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 256}, r"a\.txt' holds token 256, beyond the model's vocabulary of 256"),
        ({"seq_len": 241}, r"241 tokens in .*a\.txt"),
        ({"dp_size": 3}, "cannot be split"),
    ],
)
def test_refusals(corpus, changes, message):
    with pytest.raises(DataError, match=message):
        batches(corpus, **changes)


def test_an_overwritten_shard_raises_through_prefetch(corpus):
    (corpus.training[0].folder / "00000.bin").write_bytes(b"\xff" * 482)
    with pytest.raises(DataError, match="damaged"):
        next(batches(corpus).prefetch(0))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 300), st.text(max_size=4))
def test_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))


def test_shuffle_leaves_no_order():
    order = np.array([shuffled(index, 10**9, "key") for index in range(4000)])
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
    assert np.histogram(order, bins=10, range=(0, 10**9))[0].min() > 330


def test_the_order_never_changes_between_releases():
    assert [shuffled(index, 1000, "0/0/0") for index in range(4)] == [930, 449, 749, 409]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=5))
def test_mixture_counts_each_source_up_and_keeps_its_share(weights):
    mixture, counts = Mixture(weights), [0] * len(weights)
    for position in range(500):
        source, taken = mixture.locate(position)
        assert taken == counts[source]
        counts[source] += 1
    assert np.allclose(counts, 500 * np.array(weights) / sum(weights), atol=len(weights))
    assert mixture.counts(500) == counts
