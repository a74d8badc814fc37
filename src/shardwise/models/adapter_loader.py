"""Reading one rank's shards of the unmerged adapters.

A shard of `left @ right` needs those rows of `left` and those columns of `right`. Where ranks split a matrix by its
inputs, their terms are partial sums like its own results, so the layer's all-reduce serves both.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardwise.backends.interface import AdaptedMatrix, Backend, LowRank, Matrix, MatrixChange
from shardwise.errors import ShardwiseError
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.piece_readers import PieceReader
from shardwise.tensors.sources import TensorSource, read_in_pieces, row_runs
from shardwise.tensors.views import Transposed

if TYPE_CHECKING:
    from shardwise.models.unmerged import Change, UnmergedAdapter


class Part(NamedTuple):
    """What a rank's matrix has of one linear."""

    weight: str
    rows: Ranges
    columns: Ranges
    bias: Array | None  # unless another rank adds it


@dataclass
class AdapterLoader:
    adapters: Sequence["UnmergedAdapter"]
    backend: Backend
    read: PieceReader
    seen: set[str] = field(default_factory=set)  # the weights that have got their changes

    def linear(self, matrix: Matrix, parts: Sequence[Part], dtype: str, bias_scale: float) -> Matrix:
        """`matrix` has the rows of the parts, one after the other."""
        names = {part.weight for part in parts}
        self.seen |= names
        if not any(name in each.linears or name in each.biases for each in self.adapters for name in names):
            return matrix
        changes = [self._of_linear(each, parts, dtype, bias_scale) for each in self.adapters]
        return AdaptedMatrix(matrix, (MatrixChange(), *changes), sum(total_length(part.rows) for part in parts))

    def table(self, matrix: Matrix, name: str, rows: Ranges, dtype: str) -> Matrix:
        self.seen.add(name)
        if not any(name in each.tables for each in self.adapters):
            return matrix
        changes = [self._of_table(each.tables.get(name), rows, dtype) for each in self.adapters]
        return AdaptedMatrix(matrix, (MatrixChange(), *changes), total_length(rows))

    def check_all_seen(self, weights: Collection[str]) -> None:
        """A change to a tensor that a layer reads in some other way would be lost."""
        changed = {
            name for each in self.adapters for names in (each.linears, each.tables, each.biases) for name in names
        }
        if lost := sorted(name for name in changed - self.seen if name in weights):
            raise ShardwiseError(f"An adapter changes {lost[0]}, which only a merged one can. Give it as adapter=.")

    def _of_linear(
        self, adapter: "UnmergedAdapter", parts: Sequence[Part], dtype: str, bias_scale: float
    ) -> MatrixChange:
        terms, factors, biases, first = [], [], [], 0
        for weight, rows, columns, bias in parts:
            change, count = adapter.linears.get(weight), total_length(rows)
            factor = _factors(change, rows) if change and change.normalized else np.ones(count, np.float32)
            if change and count and total_length(columns):
                rank = (range(change.right.shape[0]),)
                a = self._matrix(change.right, rank, columns, dtype)
                terms.append(LowRank(a, self._matrix(change.left, rows, rank, dtype, factor * change.scale), first))
            factors.append(factor * (not (change and change.replaces)))
            biases.append(np.zeros(count, np.float32))
            if bias is not None:  # which the factors are not meant for
                new = adapter.biases.get(weight)
                wanted = convert(convert(new.read([rows]), dtype), "float32") if new else bias
                biases[-1] = (wanted - factors[-1] * bias) * bias_scale
            first += count
        factor, added = np.concatenate(factors), np.concatenate(biases)
        return MatrixChange(tuple(terms), factor if (factor != 1).any() else None, added if added.any() else None)

    def _of_table(self, change: "Change | None", rows: Ranges, dtype: str) -> MatrixChange:
        if change is None or not total_length(rows):
            return MatrixChange()
        rank, width = change.right.shape
        a, scales = self._matrix(change.left, rows, (range(rank),), dtype), np.full(width, change.scale, np.float32)
        b = self._matrix(Transposed(change.right, 0, 1), (range(width),), (range(rank),), dtype, scales)
        return MatrixChange((LowRank(a, b, 0),), np.zeros(width, np.float32) if change.replaces else None)

    def _matrix(
        self, source: TensorSource, rows: Ranges, columns: Ranges, dtype: str, scales: Array | None = None
    ) -> Matrix:
        def read(run: range, first: int) -> Array:
            values = convert(source.read([(run,), columns]), "float32")
            return convert(values if scales is None else values * scales[first : first + len(run), None], dtype)

        runs = list(row_runs(rows, total_length(columns), source))
        pieces = self.read(map(partial(partial, read), runs, np.cumsum([0, *map(len, runs)])))
        return self.backend.matrix((total_length(rows), total_length(columns)), pieces, None, dtype)


def _factors(change: "Change", rows: Ranges) -> Array:
    """DoRA's. A row's length is that of all its columns, whichever of them the rank has."""
    assert change.normalized
    lengths, merged = change.normalized
    norms = [np.linalg.norm(piece, axis=1) for piece in read_in_pieces(merged, [rows, (range(merged.shape[1]),)])]
    factors: Array = convert(lengths.read([rows]), "float32") / np.concatenate([np.empty(0, np.float32), *norms])
    return factors
