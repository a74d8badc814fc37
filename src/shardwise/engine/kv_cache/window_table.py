"""The block table of sliding-window layers."""

from bisect import bisect_left

from shardwise.backends.interface import FREED


class WindowTable(list[int]):
    """Most of a long one is a single run of FREED. Every step is pickled for the other ranks, so it goes as a count."""

    def __reduce__(self) -> tuple[object, ...]:
        freed = bisect_left(self, True, key=FREED.__ne__) if self and self[0] == FREED else 0
        return _restore, (freed, self[freed:])


def _restore(freed: int, rest: list[int]) -> WindowTable:
    table = WindowTable([FREED])
    table *= freed
    table += rest
    return table
