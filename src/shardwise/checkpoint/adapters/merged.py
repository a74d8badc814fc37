"""A tensor with an adapter's update, read a slice at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.checkpoint.dtypes import Array, convert
from shardwise.checkpoint.tensors import TensorSource, row_runs
from shardwise.sharding.ranges import Ranges, total_length


@dataclass(frozen=True)
class MergedMatrix:
    """`base + scale * left @ right`."""

    base: TensorSource
    left: TensorSource  # [rows, rank]
    right: TensorSource  # [rank, columns]
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, selection: Sequence[Ranges]) -> Array:
        (rows, columns), rank = selection, (range(self.right.shape[0]),)
        merged = np.empty((total_length(rows), total_length(columns)), np.float32)
        # In float32, the order of BLAS's sums would show, and that depends on the slice's shape.
        right = convert(self.right.read([rank, columns]), "float64") * self.scale
        filled = 0
        for run in row_runs(rows, merged.shape[1]):
            update = convert(self.left.read([(run,), rank]), "float64") @ right
            update += convert(self.base.read([(run,), columns]), "float32")
            merged[filled : filled + len(run)] = update
            filled += len(run)
        return merged


@dataclass(frozen=True)
class MergedBias:
    """`base + scale * update`."""

    base: TensorSource
    update: TensorSource
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, selection: Sequence[Ranges]) -> Array:
        base, update = (convert(each.read(selection), "float32") for each in (self.base, self.update))
        return base + self.scale * update
