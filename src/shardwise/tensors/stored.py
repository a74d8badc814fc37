"""A tensor at a place in a file, which is read a slice at a time."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import READABLE, STORAGE, Array
from shardwise.tensors.file_stamps import Stamp, changed, stamp_of
from shardwise.tensors.sources import indices_of, whole

_COLUMNS_AT_ONCE = 128


class RemoteFile(Protocol):
    """A file that is not whole on this disk."""

    def fill(self, rows: Array, places: list[int], limit: int) -> None:
        """Reads each row of bytes from its place. Later reads may go on up to `limit`."""


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's items lie in a file. Reads copy: mapped pages would count as the rank's memory."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in items
    stamp: Stamp = ()  # of the file, when its contents were listed
    step: int = 1  # it has one in so many rows of what is stored. The others are quicker to read than to skip.
    remote: RemoteFile | None = None  # then `path` only names the file

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamp", self.stamp or stamp_of(self.path))

    @property
    def extent(self) -> range:
        """The bytes of the file from its first item to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        size = READABLE[self.dtype].itemsize if self.dtype in READABLE else 1  # the others are 8-bit floats
        return range(self.offset, self.offset + (last + 1) * size * all(self.shape))

    @property
    def read_factor(self) -> int:
        """If it is stored by columns, each run of rows costs a read for every column."""
        return 32 if self.strides[:1] < self.strides[1:2] else 1

    def part(self, index: int, rows: range, transposed: bool = False) -> "StoredTensor":
        """`tensor[index, rows]`, or `tensor[index, :, rows].T`."""
        (_, *shape), (stride, *strides) = (
            each[:0:-1] if transposed else each[1:] for each in (self.shape, self.strides)
        )
        offset = self.offset + (index * self.strides[0] + rows.start * stride) * STORAGE[self.dtype].itemsize
        shape, strides = [len(rows), *shape], [stride * rows.step, *strides]
        return replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides), step=rows.step)

    def read(self, selection: Sequence[Ranges]) -> Array:
        values = self._read_as_stored(selection)
        return _by_rows(values) if values.ndim == 2 and not values.flags.c_contiguous else values

    def _read_as_stored(self, selection: Sequence[Ranges]) -> Array:
        if not self.shape:
            return replace(self, shape=(1,), strides=(1,)).read(whole([1])).reshape(())
        if self.step > 1 and total_length(selection[0]):
            return self._read_with_gaps(selection)
        order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        if order != sorted(order):  # a transposed view, which torch.save keeps as it is
            shape, strides, chosen = zip(
                *((self.shape[axis], self.strides[axis], selection[axis]) for axis in order), strict=True
            )
            return replace(self, shape=shape, strides=strides).read(chosen).transpose(np.argsort(order))
        values = np.empty([total_length(ranges) for ranges in selection], READABLE[self.dtype])
        if not values.size:
            return values
        starts, runs = self._runs(selection)
        by_start, size = values.view(np.uint8).reshape(len(starts), -1), values.itemsize
        filled, reads = 0, []
        for first, count in runs:
            reads.append((by_start[:, filled : filled + count * size], self.offset + (starts + first) * size))
            filled += count * size
        if self.remote:
            for rows, places in reads:
                self.remote.fill(rows, places.tolist(), self.extent.stop)
            return values
        with self.path.open("rb", buffering=0) as file:
            for rows, places in reads:
                self._fill(file.fileno(), rows, places.tolist())
            if stamp_of(file.fileno()) != self.stamp:
                raise changed(self.path)
        return values

    def _read_with_gaps(self, selection: Sequence[Ranges]) -> Array:
        (rows, *others), step = selection, self.step
        shape, strides = (self.shape[0] * step, *self.shape[1:]), (self.strides[0] // step, *self.strides[1:])
        stored = replace(self, shape=shape, strides=strides, step=1)
        runs = (range(run.start * step, (run.stop - 1) * step + 1) for run in rows if run)
        return np.concatenate([stored._read_as_stored([(run,), *others])[::step] for run in runs])

    def _fill(self, file: int, rows: Array, places: list[int]) -> None:
        # A slice of columns is thousands of short reads, so no Python runs between them.
        counts = list(map(os.preadv, itertools.repeat(file), zip(rows), places))
        if sum(counts) == rows.size:
            return
        for row, place, filled in zip(rows, places, counts, strict=True):
            while filled < len(row):
                if not (got := os.preadv(file, [row[filled:]], place + filled)):
                    raise ShardwiseError(f"{self.path} is cut short. Download or copy it again.")
                filled += got

    def _runs(self, selection: Sequence[Ranges]) -> tuple[Array, list[tuple[int, int]]]:
        """The selection as starts, and the unbroken (first item, count) runs that follow each of them."""
        outer, runs, span = len(self.shape), [(0, 1)], 1
        while outer and runs == [(0, span)] and self.strides[outer - 1] == span:
            outer -= 1
            runs = [(run.start * span, len(run) * span) for run in selection[outer]]
            span *= self.shape[outer]
        starts = np.zeros(1, np.int64)
        for ranges, stride in zip(selection[:outer], self.strides, strict=False):
            starts = np.add.outer(starts, indices_of(ranges) * stride).ravel()
        return starts, runs


def _by_rows(matrix: Array) -> Array:
    """A copy in C order. NumPy's own misses the cache on every item, so a few columns at a time go through a buffer."""
    (rows, columns), copy = matrix.shape, np.empty(matrix.shape, matrix.dtype)
    buffer = np.empty((_COLUMNS_AT_ONCE, rows + 32), matrix.dtype)[:, :rows].T  # padded, or they share cache sets
    for start in range(0, columns, _COLUMNS_AT_ONCE):
        count = min(_COLUMNS_AT_ONCE, columns - start)
        buffer[:, :count] = matrix[:, start : start + count]
        copy[:, start : start + count] = buffer[:, :count]
    return copy
