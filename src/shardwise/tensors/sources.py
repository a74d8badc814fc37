"""Tensors that are read a slice at a time, wherever they come from."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from shardwise.sharding.ranges import Ranges, runs_of, total_length
from shardwise.tensors.dtypes import READABLE, Array, convert

_PIECE_ITEMS = 1 << 18


class TensorSource(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, selection: Sequence[Ranges]) -> Array:
        """The chosen ranges of each axis, joined in order."""


class ListedTensor(TensorSource, Protocol):
    """An entry of a checkpoint's catalog."""

    @property
    def path(self) -> Path: ...

    @property
    def dtype(self) -> str: ...


Catalog = dict[str, ListedTensor]  # a checkpoint's tensors, by name


def whole(shape: Sequence[int]) -> tuple[Ranges, ...]:
    return tuple((range(size),) for size in shape)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def indices_of(ranges: Ranges) -> Array:
    return np.concatenate([np.arange(run.start, run.stop, run.step) for run in ranges or [range(0)]])


def row_runs(rows: Ranges, width: int, source: object = None) -> Iterator[range]:
    """Runs that are small enough to add nothing to peak memory. A source whose reads cost more has a `read_factor`."""
    while hasattr(source, "source"):  # a view
        source = source.source
    step = max(16, _PIECE_ITEMS * getattr(source, "read_factor", 1) // max(1, width) // 16 * 16)
    return (run[start : start + step] for run in rows for start in range(0, len(run), step))


def read_rows(source: TensorSource, rows: Array, others: Sequence[Ranges]) -> Array:
    """`rows` may repeat, and be in any order."""
    distinct, places = np.unique(rows, return_inverse=True)
    return source.read([runs_of(distinct.tolist()), *others])[places]


def read_in_pieces(source: TensorSource, selection: Sequence[Ranges]) -> Iterator[Array]:
    rows, *others = selection
    return (source.read([(run,), *others]) for run in row_runs(rows, math.prod(map(total_length, others)), source))


@dataclass(frozen=True, eq=False)
class ComputedTensor:
    shape: tuple[int, ...]
    compute: Callable[[Sequence[Ranges]], Array]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.compute(selection)


def same_values(first: ListedTensor, second: ListedTensor) -> bool:
    comparable = first.shape == second.shape != () and {first.dtype, second.dtype} <= READABLE.keys()
    if first == second or not comparable:
        return first == second
    pieces = zip(*(read_in_pieces(each, whole(each.shape)) for each in (first, second)), strict=True)
    return all(np.array_equal(convert(a, "float32"), convert(b, "float32")) for a, b in pieces)
