"""A tensor with an adapter's update, read a slice at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.checkpoint.adapters.files import LoraUpdate
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import TensorSource, indices_of, read_in_pieces, row_runs
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.views import SameShape, Squeezed, Transposed, Window


def with_lora(
    tensors: Mapping[str, TensorSource], weight: str, bias: str, update: LoraUpdate, scale: float, is_linear: bool
) -> dict[str, TensorSource]:
    """A linear's weight is [outputs, inputs], and any other's the reverse."""
    left, right = (update.b, update.a) if is_linear else (Transposed(update.a, 0, 1), Transposed(update.b, 0, 1))
    merged: dict[str, TensorSource] = {weight: MergedMatrix(tensors[weight], left, right, scale)}
    if update.bias:
        merged[bias] = MergedBias(tensors.get(bias) or Zeros(update.bias.shape), update.bias, scale)
    return merged


@dataclass(frozen=True)
class Zeros:
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return np.zeros(list(map(total_length, selection)), np.float32)


@dataclass(frozen=True)
class MergedMatrix(SameShape):
    """`source + scale * left @ right`."""

    left: TensorSource  # [rows, rank]
    right: TensorSource  # [rank, columns]
    scale: float

    def read(self, selection: Sequence[Ranges]) -> Array:
        (rows, columns), rank = selection, (range(self.right.shape[0]),)
        merged = np.empty((total_length(rows), total_length(columns)), np.float32)
        # In float32, the order of BLAS's sums would show, and that depends on the slice's shape.
        right = convert(self.right.read([rank, columns]), "float64") * self.scale
        filled = 0
        for run in row_runs(rows, merged.shape[1], self.source):
            update = convert(self.left.read([(run,), rank]), "float64") @ right
            update += convert(self.source.read([(run,), columns]), "float32")
            merged[filled : filled + len(run)] = update
            filled += len(run)
        return merged


@dataclass(frozen=True)
class MergedBias(SameShape):
    """`source + scale * update`."""

    update: TensorSource
    scale: float

    def read(self, selection: Sequence[Ranges]) -> Array:
        base, update = (convert(each.read(selection), "float32") for each in (self.source, self.update))
        return base + self.scale * update


@dataclass(frozen=True)
class MergedStack(SameShape):
    """`source[e] + scale * left[e] @ right[e]` for each expert."""

    left: StoredTensor  # [experts, rows, rank]
    right: StoredTensor  # [experts, rank, columns]
    scale: float

    def read(self, selection: Sequence[Ranges]) -> Array:
        experts, rows, columns = selection
        merged = np.empty(list(map(total_length, selection)), np.float32)
        for place, expert in enumerate(indices_of(experts).tolist()):
            left, right = (each.part(expert, range(each.shape[1])) for each in (self.left, self.right))
            base = Squeezed(Window(self.source, 0, range(expert, expert + 1)), 0)
            merged[place] = MergedMatrix(base, left, right, self.scale).read([rows, columns])
        return merged


@dataclass(frozen=True)
class Renormalized(SameShape):
    """Each row of a matrix, scaled to the length that DoRA learned for it."""

    lengths: TensorSource

    def read(self, selection: Sequence[Ranges]) -> Array:
        (rows, columns), pieces = selection, [np.empty((0, total_length(selection[1])), np.float32)]
        for run in row_runs(rows, self.shape[1]):
            values = self.source.read([(run,), (range(self.shape[1]),)])  # whole rows, whatever the slice
            factors = convert(self.lengths.read([(run,)]), "float32") / np.linalg.norm(values, axis=1)
            pieces.append(values[:, indices_of(columns)] * factors[:, None])
        return np.concatenate(pieces)


@dataclass(frozen=True)
class WithRows(SameShape):
    """A table in which some rows are replaced."""

    indices: tuple[int, ...]
    rows: TensorSource

    def read(self, selection: Sequence[Ranges]) -> Array:
        values = np.array(convert(self.source.read(selection), "float32"))
        _, places, replaced = np.intersect1d(indices_of(selection[0]), self.indices, return_indices=True)
        if len(places):
            rows = self.rows.read([(range(len(self.indices)),), selection[1]])
            values[places] = convert(rows[replaced], "float32")
        return values


@dataclass(frozen=True)
class MeanRows:
    """Copies of a table's mean row, with which transformers starts added tokens."""

    table: TensorSource
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self.table.shape[1:])

    def read(self, selection: Sequence[Ranges]) -> Array:
        pieces = read_in_pieces(self.table, [(range(self.table.shape[0]),), *selection[1:]])
        mean = sum(convert(piece, "float64").sum(0) for piece in pieces) / self.table.shape[0]
        return np.full(list(map(total_length, selection)), mean, np.float32)
