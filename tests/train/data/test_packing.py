from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from fp8dist_train.data.packing import Packing


def sequences_by_best_fit(lengths, seq_len):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((room or seq_len) - length)
    return len(rooms)


@given(st.lists(st.sampled_from([0, 0, 1, 2, 7, 30]), min_size=2, max_size=24))
def test_each_example_is_packed_once_and_as_tightly_as_one_by_one(counts):
    seq_len = len(counts) - 1
    packing = Packing(counts, seq_len)
    sequences = [packing[index] for index in range(len(packing))]
    examples = [(length, number) for length in range(1, seq_len + 1) for number in range(counts[length])]
    assert Counter(example for sequence in sequences for example in sequence) == Counter(examples)
    assert all(0 < sum(length for length, _ in sequence) <= seq_len for sequence in sequences)
    assert len(packing) == sequences_by_best_fit([length for length, _ in examples], seq_len)


def test_the_work_does_not_depend_on_the_number_of_examples():
    assert len(Packing([0, 0, 0, 10**12, 0, 10**12, 0, 0, 0], 8)) == 10**12
