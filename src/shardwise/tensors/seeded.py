"""Tensors that are made up from a seed, for random weights."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import indices_of, whole


@dataclass(frozen=True, eq=False)
class RandomTensor:
    """Seeded values that don't depend on how the tensor is split. Each row is a stretch of a shared pool."""

    name: str
    shape: tuple[int, ...]
    pool: Array
    read_factor = 4  # its reads cost mostly Python

    @staticmethod
    def make_pool(mean: float, dtype: str, deviation: float = 0.02) -> Array:
        return convert(np.random.default_rng(0).normal(mean, deviation, 1 << 18), dtype)

    def read(self, selection: Sequence[Ranges]) -> Array:
        *outer, columns = selection or whole([1])
        values = stretches_of(self.pool, self.starts(outer), columns)
        return values.reshape([total_length(ranges) for ranges in selection])

    def starts(self, outer: Sequence[Ranges]) -> Array:
        """Of these rows, in the pool."""
        rows, width = np.zeros(1, np.int64), self.shape[-1] if self.shape else 1
        for ranges, size in zip(outer, self.shape, strict=False):
            rows = np.add.outer(rows * size, indices_of(ranges)).ravel()
        return (zlib.crc32(self.name.encode()) + rows * 2654435761) % (len(self.pool) - width + 1)


def stretches_of(pool: Array, starts: Array, columns: Ranges) -> Array:
    """A row for each start, with the items that lie `columns` after it."""
    runs = [sliding_window_view(pool[run.start :], len(run))[starts] for run in columns or [range(0)]]
    return runs[0] if len(runs) == 1 else np.concatenate(runs, 1)
