"""Laying weights out as the kernels read them (see `Matrix` in csrc/kernels.h)."""

from collections.abc import Iterable

import numpy as np

from shardwise.checkpoint.dtypes import STORAGE, Array
from shardwise.ranks import system

PANEL = 16
_SLAB_BYTES = 256 << 20


def padded(count: int) -> int:
    return -(-count // PANEL) * PANEL


class Arena:
    """Hands out zeroed memory back to back, so that huge pages are filled."""

    def __init__(self) -> None:
        self._slabs: list[Array] = []
        self._rest: Array = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        if size > len(self._rest):
            self._rest = np.frombuffer(system.private_memory(max(size, _SLAB_BYTES), huge_pages=True), np.uint8)
            self._slabs.append(self._rest)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


def pack(arena: Arena, shape: tuple[int, int], pieces: Iterable[Array], dtype: str) -> Array:
    """The bytes of the panels, from runs of rows."""
    outputs, inputs = map(padded, shape)
    memory = arena.take(outputs * inputs * STORAGE[dtype].itemsize)
    if not memory.size:
        return memory
    lane = np.uint16 if dtype == "float16" else np.uint32  # a bfloat16 lane is two neighbouring inputs
    panels = memory.view(lane).reshape(outputs // PANEL, -1, PANEL)
    row = 0
    for piece in pieces:
        if shape[1] < inputs:
            piece = np.pad(piece, [(0, 0), (0, inputs - shape[1])])
        rest = np.ascontiguousarray(piece).view(lane)
        while len(rest):
            panel, first = divmod(row, PANEL)
            rows, rest = rest[: PANEL - first], rest[PANEL - first :]
            panels[panel, :, first : first + len(rows)] = rows.T
            row += len(rows)
    return memory
