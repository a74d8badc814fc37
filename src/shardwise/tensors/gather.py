"""Assembling a tensor from the ranks' shards, one selection at a time, so that no process holds all of it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array

Selection = Sequence[Ranges]  # for each axis of a whole tensor
Index = tuple[slice, ...]


class Patch(NamedTuple):
    """A block of a shard, and its place in the selection that was asked for."""

    place: tuple[slice | Array, ...]
    values: Array


def overlaps(held: Ranges, wanted: Ranges) -> Iterator[tuple[slice, slice]]:
    """Along one axis, where each common run lies among the indices that are held, and among those that are wanted."""
    for (own, here), (run, there) in itertools.product(_with_offsets(held), _with_offsets(wanted)):
        start, stop = max(own.start, run.start), min(own.stop, run.stop)
        if start < stop:
            yield slice(start + here, stop + here), slice(start + there, stop + there)


def patches(held: Selection, wanted: Selection, read: Callable[[Index], Array]) -> list[Patch]:
    """What one shard has of a selection. `read` indexes the shard."""
    by_axis = [overlaps(*axis) for axis in zip(held, wanted, strict=True)]
    return [
        Patch(tuple(there for _, there in block), read(tuple(here for here, _ in block)))
        for block in itertools.product(*by_axis)
    ]


def assemble(shape: Sequence[int], found: Sequence[Patch]) -> Array:
    """Where patches overlap, the last counts."""
    values = np.zeros(shape, found[0].values.dtype if found else np.float32)
    for patch in found:
        values[patch.place] = patch.values
    return values


@dataclass(frozen=True, eq=False)
class GatheredTensor:
    """A tensor source. `fetch` gives every rank's patches, which must cover the selection."""

    name: str
    shape: tuple[int, ...]
    fetch: Callable[[Selection], Sequence[Patch]]

    def read(self, selection: Selection) -> Array:
        found, shape = self.fetch(selection), list(map(total_length, selection))
        is_filled = np.zeros(shape, bool)
        for patch in found:
            is_filled[patch.place] = True
        if not is_filled.all():
            raise incomplete(self.name)
        return assemble(shape, found)


def incomplete(name: str) -> ShardwiseError:
    return ShardwiseError(f"What the ranks hold of {name} does not make one whole tensor. Save it from tp=1.")


def _with_offsets(ranges: Ranges) -> Iterator[tuple[range, int]]:
    """With what turns an index of the whole axis into a position among the ranges."""
    position = 0
    for run in ranges:
        yield run, position - run.start
        position += len(run)
