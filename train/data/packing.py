"""Fits whole examples into sequences. Changing how changes every resumed run."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class _Slots(NamedTuple):
    """Each sequence of a group takes the next `each` examples of this length, from number `first` on."""

    length: int
    first: int
    each: int


class _Group(NamedTuple):
    """Sequences that are filled alike."""

    room: int
    sequences: int
    slots: tuple[_Slots, ...]


class Packing:
    """Best fit, longest first. It works on the counts of the lengths, so more examples cost it nothing."""

    def __init__(self, counts: Sequence[int], seq_len: int) -> None:
        """There are `counts[n]` examples of `n` tokens. Those of none are left out."""
        groups: list[_Group] = []
        for length in range(len(counts) - 1, 0, -1):
            placed = 0
            while left := counts[length] - placed:
                best = bisect.bisect_left(groups, length, key=_room)
                room, sequences, slots = groups.pop(best) if best < len(groups) else (seq_len, 0, ())
                each = min(room // length, left)
                filled = min(left // each, sequences) if slots else left // each
                if filled < sequences:
                    rest = tuple(old._replace(first=old.first + filled * old.each) for old in slots)
                    bisect.insort(groups, _Group(room, sequences - filled, rest), key=_room)
                fuller = _Group(room - each * length, filled, (*slots, _Slots(length, placed, each)))
                bisect.insort(groups, fuller, key=_room)
                placed += filled * each
        self._groups = groups
        self._starts = [0, *itertools.accumulate(group.sequences for group in groups)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, sequence: int) -> list[tuple[int, int]]:
        """For each of its examples: the length, and its number among the examples of that length."""
        group = bisect.bisect_right(self._starts, sequence) - 1
        within = sequence - self._starts[group]
        return [
            (length, first + within * each + place)
            for length, first, each in self._groups[group].slots
            for place in range(each)
        ]


def _room(group: _Group) -> int:
    return group.room
