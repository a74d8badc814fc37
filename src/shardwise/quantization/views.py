"""Views that turn the parts of a published matrix into the codes, scales and zeros of a GroupedTensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.sharding.ranges import Ranges, runs_of
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import TensorSource, indices_of, read_rows
from shardwise.tensors.views import SameShape


@dataclass(frozen=True)
class Unpacked:
    """The bit fields of a matrix of 32-bit words, laid out along one axis as uint8."""

    words: TensorSource
    axis: int
    shape: tuple[int, ...]
    bits: int
    places: tuple[int, ...] = ()  # of each value in its word, from the low bits; in order if empty
    added: int = 0  # to each value, which wraps around
    carries: bool = False  # a value that wraps around carries into the next

    def read(self, selection: Sequence[Ranges]) -> Array:
        count, mask = 32 // self.bits, (1 << self.bits) - 1
        wanted = indices_of(selection[self.axis])
        needed, word_of = np.unique(wanted // count, return_inverse=True)
        chosen = [runs_of(needed.tolist()) if axis == self.axis else each for axis, each in enumerate(selection)]
        words = np.ascontiguousarray(self.words.read(chosen)).view(np.uint32)
        if self.carries:
            words = words + np.uint32(self.added * (0xFFFFFFFF // mask))
        fields = [(words >> self.bits * place).astype(np.uint8) for place in self.places or range(count)]
        shape = [size * count if axis == self.axis else size for axis, size in enumerate(words.shape)]
        values = np.stack(fields, self.axis + 1).reshape(shape)
        if self.added and not self.carries:
            values += self.added
        values &= mask
        places = word_of * count + wanted % count
        return values if np.array_equal(places, np.arange(shape[self.axis])) else values.take(places, self.axis)


@dataclass(frozen=True)
class WordBytes:
    """A matrix of 32-bit words as their bytes, from the low one. Only whole words can be read."""

    words: TensorSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[0], 4 * self.words.shape[1]

    def read(self, selection: Sequence[Ranges]) -> Array:
        columns = tuple(range(run.start // 4, run.stop // 4) for run in selection[1])
        return np.ascontiguousarray(self.words.read([selection[0], columns])).view(np.uint8)


@dataclass(frozen=True)
class Unsigned(SameShape):
    """int8 values as codes."""

    zero_point: int = 128

    def read(self, selection: Sequence[Ranges]) -> Array:
        return np.ascontiguousarray(self.source.read(selection)).view(np.uint8) + np.uint8(self.zero_point)


@dataclass(frozen=True)
class RepeatedRows:
    """Each row of the source stands for `times` rows, and the last for those that are left."""

    source: TensorSource
    times: int
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return read_rows(self.source, indices_of(selection[0]) // self.times, selection[1:])


@dataclass(frozen=True)
class SomeRows:
    source: TensorSource
    rows: range  # with a step, the rows between are read too: one long read is faster than many short ones

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.source.shape[1:]

    def read(self, selection: Sequence[Ranges]) -> Array:
        runs = [self.rows[run.start : run.stop] for run in selection[0] if run]
        spans = [range(run[0], run[-1] + 1) for run in runs] or [range(0)]
        pieces = [self.source.read([(span,), *selection[1:]])[:: self.rows.step] for span in spans]
        return np.ascontiguousarray(pieces[0]) if len(pieces) == 1 else np.concatenate(pieces)
