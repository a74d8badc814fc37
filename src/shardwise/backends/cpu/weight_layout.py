"""Laying weights out as the kernels read them (see `Matrix` in csrc/matrix.h)."""

import mmap
from collections.abc import Callable, Iterable

import numpy as np

from shardwise import native, system
from shardwise.tensors.dtypes import STORAGE, Array

PANEL = 16
_SLAB_BYTES = 256 << 20
_LINE_BYTES = 64
_TOUCH_BYTES = 16 << 20
HUGE_PAGE_BYTES = 2 << 20


def padded(count: int) -> int:
    return -(-count // PANEL) * PANEL


def vector_bytes(width: int, dtype: str) -> int:
    """In a cache."""
    return padded(width) * STORAGE[dtype].itemsize if dtype in STORAGE else padded(width) + 4


def cache_bytes_per_token(kv_heads: int, head_dim: int, dtype: str) -> int:
    return 2 * kv_heads * vector_bytes(head_dim, dtype)


class Arena:
    """Hands out zeroed memory back to back, so that huge pages are filled."""

    is_filled = False  # with the weights, from an earlier run
    has_huge_pages = True
    _rest: Array  # of the newest slab

    def __init__(self, expected_bytes: int = 0) -> None:
        self._expected = expected_bytes
        self._slabs: list[tuple[mmap.mmap, int]] = []  # with their addresses
        self.taken: list[Array] = []
        self._open_slab(expected_bytes + _SLAB_BYTES)

    def touch_while(self, condition: Callable[[], bool]) -> None:
        """Has the system clear the expected pages now, which takes longer than reading the weights will."""
        for start in range(0, self._expected, _TOUCH_BYTES):
            if not condition():
                break
            self._rest[start : min(start + _TOUCH_BYTES, self._expected) : mmap.PAGESIZE] = 0

    def take(self, size: int) -> Array:
        self._rest = self._rest[-(len(self._slab) - len(self._rest)) % _LINE_BYTES :]
        if size > len(self._rest):
            self.release_rest()
            self._open_slab(max(size, _SLAB_BYTES))
        self.taken.append(self._rest[:size])
        self._rest = self._rest[size:]
        return self.taken[-1]

    def release_rest(self) -> None:
        start = len(self._slab) - len(self._rest)
        start += -start % HUGE_PAGE_BYTES
        if start < len(self._slab):
            self._slab.madvise(mmap.MADV_DONTNEED, start)

    def release(self, taken: Array) -> None:
        """The whole pages of what `take` gave."""
        for slab, address in self._slabs:
            start = taken.ctypes.data - address
            first, stop = start + -start % mmap.PAGESIZE, (start + taken.size) // mmap.PAGESIZE * mmap.PAGESIZE
            if 0 <= start < len(slab) and first < stop:
                slab.madvise(mmap.MADV_DONTNEED, first, stop - first)

    def _open_slab(self, size: int) -> None:
        self._slab = system.private_memory(size, self.has_huge_pages)
        self._rest = np.frombuffer(self._slab, np.uint8)
        self._slabs.append((self._slab, self._rest.ctypes.data))


def pack(arena: Arena, shape: tuple[int, int], pieces: Iterable[Array], dtype: str) -> Array:
    """The bytes of the panels, from runs of rows."""
    outputs, inputs = map(padded, shape)
    panels = arena.take(outputs * inputs * STORAGE[dtype].itemsize)
    module, row = native.module(), 0
    for piece in pieces if panels.size else ():
        if shape[1] < inputs:
            piece = np.pad(piece, [(0, 0), (0, inputs - shape[1])])
        module.pack_rows(np.ascontiguousarray(piece).view(np.uint8), module.DType[dtype], row, panels)
        row += len(piece)
    return panels


def unpack(panels: Array, shape: tuple[int, int], dtype: str, rows: range) -> Array:
    by_panel = panels.reshape(padded(shape[0]) // PANEL, -1)
    lane_bytes = 2 if dtype == "float16" else 4
    return rows_of(by_panel, lane_bytes, rows).view(STORAGE[dtype])[:, : shape[1]]


def rows_of(by_panel: Array, lane_bytes: int, rows: range) -> Array:
    """The bytes of each row, from panels in which the rows take turns at `lane_bytes` each."""
    chosen = np.ascontiguousarray(by_panel[rows.start // PANEL : padded(rows.stop) // PANEL])
    lanes = chosen.view(f"u{lane_bytes}").reshape(len(chosen), -1, PANEL).swapaxes(1, 2)
    by_row = np.ascontiguousarray(lanes).reshape(len(chosen) * PANEL, -1).view(np.uint8)
    return by_row[rows.start % PANEL :][: len(rows)]
