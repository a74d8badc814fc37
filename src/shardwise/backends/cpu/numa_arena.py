"""Memory for the weights of a rank whose threads run on several NUMA nodes.

A page comes from the node of the thread that touches it first. Unlike mbind, that needs no privilege in a container,
yields to the user's own memory policy, and falls back to another node if one is full.
"""

import contextlib
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby, pairwise

from shardwise import system
from shardwise.backends.cpu.weight_layout import HUGE_PAGE_BYTES, Arena
from shardwise.host import Core
from shardwise.tensors.dtypes import Array

_TOUCH_BYTES = 2 * HUGE_PAGE_BYTES
_MOST_HUGE_RUNS = 8192  # each splits a mapping in three, and Linux allows a process 65,530 by default


class NumaArena(Arena):
    """Thread m reads the m-th run of each matrix (`Program::share`), so that run is put on its node."""

    has_huge_pages = False  # one of them could hold the runs of several nodes

    def __init__(self, members: Sequence[Core]) -> None:
        super().__init__()
        by_node = [list(own) for _, own in groupby(members, key=lambda member: member.node)]
        ends = list(accumulate((sum(member.speed for member in own) for own in by_node), initial=0.0))
        self._cuts = [end / ends[-1] for end in ends]
        self._touchers = [
            ThreadPoolExecutor(len(own), "touch", system.pin_to, ({cpu for member in own for cpu in member.cpus},))
            for own in by_node
        ]
        self._huge_runs = 0

    def take(self, size: int) -> Array:
        array = super().take(size)
        address, touches = array.ctypes.data, []
        edges = (address + round(cut * size) for cut in self._cuts)
        for toucher, (start, stop) in zip(self._touchers, pairwise(edges), strict=True):
            self._allow_huge_pages(start, stop)
            first_page = start + -start % mmap.PAGESIZE
            firsts = array[first_page - address : stop - address : mmap.PAGESIZE]  # a byte of each page
            count = _TOUCH_BYTES // mmap.PAGESIZE
            touches += [toucher.submit(_touch, firsts[at : at + count]) for at in range(0, len(firsts), count)]
        for touch in touches:
            touch.result()
        return array

    def _allow_huge_pages(self, start: int, stop: int) -> None:
        """Those that lie wholly between these addresses."""
        start, stop = start + -start % HUGE_PAGE_BYTES, stop - stop % HUGE_PAGE_BYTES
        if start < stop and self._huge_runs < _MOST_HUGE_RUNS:
            self._huge_runs += 1
            slab, address = self._slabs[-1]
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                slab.madvise(mmap.MADV_HUGEPAGE, start - address, stop - start)


def _touch(firsts: Array) -> None:
    firsts[:] = 0
