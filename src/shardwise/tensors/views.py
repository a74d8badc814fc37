"""Stored tensors that are cut, joined or transposed without being read, so that a slice maps back to the files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from shardwise.sharding.ranges import Ranges, scaled, total_length
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import TensorSource

T = TypeVar("T")


def _with(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


@dataclass(frozen=True)
class SameShape:
    """The base of views that change only the values."""

    source: TensorSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape


@dataclass(frozen=True)
class ListedView(SameShape):
    """A view as an entry of a catalog."""

    path: Path
    dtype: str

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.source.read(selection)


@dataclass(frozen=True)
class Window:
    source: TensorSource
    axis: int
    part: range

    @property
    def shape(self) -> tuple[int, ...]:
        return _with(self.source.shape, self.axis, len(self.part))

    def read(self, selection: Sequence[Ranges]) -> Array:
        shifted = tuple(scaled(run, 1, self.part.start) for run in selection[self.axis])
        return self.source.read(_with(selection, self.axis, shifted))


@dataclass(frozen=True)
class WithNewAxis:
    source: TensorSource
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.source.shape[: self.axis], 1, *self.source.shape[self.axis :])

    def read(self, selection: Sequence[Ranges]) -> Array:
        values = np.expand_dims(self.source.read([*selection[: self.axis], *selection[self.axis + 1 :]]), self.axis)
        return values if total_length(selection[self.axis]) else values.take([], self.axis)


@dataclass(frozen=True)
class Squeezed:
    source: TensorSource
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[: self.axis] + self.source.shape[self.axis + 1 :]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.source.read([*selection[: self.axis], (range(1),), *selection[self.axis :]]).squeeze(self.axis)


@dataclass(frozen=True)
class Joined:
    parts: tuple[TensorSource, ...]
    axis: int

    def __post_init__(self) -> None:
        if len({_with(part.shape, self.axis, 0) for part in self.parts}) > 1:
            raise ValueError(f"tensors of the shapes {sorted({part.shape for part in self.parts})} cannot be joined")

    @property
    def shape(self) -> tuple[int, ...]:
        return _with(self.parts[0].shape, self.axis, sum(part.shape[self.axis] for part in self.parts))

    def read(self, selection: Sequence[Ranges]) -> Array:
        pieces = []
        for run in selection[self.axis]:
            start = 0
            for part in self.parts:
                size = part.shape[self.axis]
                if inside := range(max(run.start - start, 0), min(run.stop - start, size)):
                    pieces.append(part.read(_with(selection, self.axis, (inside,))))
                start += size
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [convert(piece, "float32") for piece in pieces]
        return np.concatenate(pieces, self.axis) if pieces else np.empty(list(map(total_length, selection)))


@dataclass(frozen=True)
class Transposed:
    source: TensorSource
    first: int
    second: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self._swapped(self.source.shape)

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.source.read(self._swapped(selection)).swapaxes(self.first, self.second)

    def _swapped(self, values: Sequence[T]) -> tuple[T, ...]:
        return _with(_with(values, self.first, values[self.second]), self.second, values[self.first])
