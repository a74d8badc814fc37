"""Dividing whole units, such as heads, among ranks."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

Ranges = tuple[range, ...]


class Dealer:
    """Splits counts in proportion to shares. Leftovers go to the ranks that earlier deals left shortest."""

    def __init__(self, shares: Sequence[float]) -> None:
        self.shares = shares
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
        return consecutive(sizes)


def consecutive(sizes: Iterable[int]) -> list[range]:
    """Runs of these sizes, one after the other from 0."""
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def scaled(units: range, size: int, offset: int = 0) -> range:
    """The indices that `units` of `size` each cover."""
    return range(offset + units.start * size, offset + units.stop * size)


def total_length(ranges: Ranges) -> int:
    return sum(map(len, ranges))


def runs_of(indices: Iterable[int]) -> Ranges:
    """Ascending indices as the fewest ranges."""
    runs = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return tuple(range(run[0], run[-1] + 1) for run in runs)


class Span(NamedTuple):
    """A run of an axis that a rank holds."""

    local_start: int  # in its shard
    start: int  # in the whole
    length: int
    is_first: bool  # no earlier rank holds it too, as one may a shared KV head


@lru_cache(maxsize=4096)
def spans_of(by_rank: tuple[Ranges, ...], rank: int) -> list[Span]:
    earlier = [run for ranges in by_rank[:rank] for run in ranges]
    edges = {edge for run in earlier for edge in (run.start, run.stop)}
    spans, position = [], 0
    for own in by_rank[rank]:
        for start, stop in pairwise(sorted({own.start, own.stop, *filter(own.__contains__, edges)})):
            spans.append(Span(position, start, stop - start, not any(start in run for run in earlier)))
            position += stop - start
    return spans


def deal_heads(dealer: Dealer, heads: int, groups: int) -> list[range]:
    """Whole groups, or else parts of one, so that a rank's groups are equal. A rank left with none repeats a head."""
    size, ranks = heads // groups, len(dealer.shares)
    if groups >= ranks:
        runs = [scaled(run, size) for run in dealer.deal(groups)]
    else:
        runs = []
        for group, members in enumerate(Dealer([1] * groups).deal(ranks)):
            among = dealer if groups == 1 else Dealer(dealer.shares[members.start : members.stop])
            runs += [scaled(run, 1, group * size) for run in among.deal(size)]
    return [run or min(filter(None, runs), key=len) for run in runs]
