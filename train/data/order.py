"""The order of samples, as pure functions of a position. Changing one changes every resumed run."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

_FEISTEL_ROUNDS = 6


def shuffled(index: int, size: int, key: str) -> int:
    """Element `index` of the permutation of range(size) that `key` picks, with no table.

    A Feistel network permutes the next power of four, and is applied again until it lands inside the range.
    """
    half_bits = max(((size - 1).bit_length() + 1) // 2, 1)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << half_bits | right
        if index < size:
            return index


class Mixture:
    """Interleaves sources evenly, so that every stretch of samples holds each source's share."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        # Each source takes its share of the positions that the sources before it have left.
        self._shares = [(weight / sum(exact[i:])).as_integer_ratio() for i, weight in enumerate(exact)]

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each source gives."""
        counts = []
        for numerator, denominator in self._shares:
            counts.append(samples * numerator // denominator)
            samples -= counts[-1]
        return counts

    def locate(self, position: int) -> tuple[int, int]:
        """The source of the sample at `position`, and how many samples it gave before."""
        for source, (numerator, denominator) in enumerate(self._shares[:-1]):
            taken = position * numerator // denominator
            if (position + 1) * numerator // denominator > taken:
                return source, taken
            position -= taken
        return len(self._shares) - 1, position
