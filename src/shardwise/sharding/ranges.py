"""Dividing whole units, such as heads, among ranks."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

Ranges = tuple[range, ...]


class Dealer:
    """Splits counts in proportion to shares. Leftovers go to the ranks that earlier deals left shortest."""

    def __init__(self, shares: Sequence[float]) -> None:
        total = sum(map(Fraction, shares))
        self._parts = [Fraction(share) / total for share in shares]
        self._owed = [Fraction(0)] * len(shares)

    def deal(self, count: int) -> list[range]:
        """One run of consecutive units for each rank, in rank order. A run may be empty."""
        sizes = [int(count * part) for part in self._parts]
        remainders = [count * part - size for part, size in zip(self._parts, sizes, strict=True)]
        self._owed = [owed + remainder for owed, remainder in zip(self._owed, remainders, strict=True)]
        inexact = [rank for rank, remainder in enumerate(remainders) if remainder]
        for rank in sorted(inexact, key=lambda rank: -self._owed[rank])[: count - sum(sizes)]:
            sizes[rank] += 1
            self._owed[rank] -= 1
        return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def scaled(units: range, size: int, offset: int = 0) -> range:
    """The indices that `units` of `size` each cover."""
    return range(offset + units.start * size, offset + units.stop * size)


def total_length(ranges: Ranges) -> int:
    return sum(map(len, ranges))
