"""Which shard of a tensor a rank holds, and redistributing it, with gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from torch import Tensor

from shardwise.distributed.axis_group import AxisGroup
from shardwise.global_tensor.collectives import all_gather, with_backward
from shardwise.sharding.ranges import Dealer


class Logits:
    """Marks a head's output, which need not be gathered if it has given a loss."""

    gave_loss = False


@dataclass(frozen=True)
class Shard:
    """One axis divided among a group, like DTensor's `Shard` but with sizes that may differ."""

    axis: int  # from 0
    group: AxisGroup
    runs: tuple[range, ...]  # by the group's ranks, within what earlier shards of the axis have left
    is_stored: bool = False  # of a weight: it saves memory, and is undone for every use
    logits: Logits | None = field(default=None, compare=False)

    @property
    def own(self) -> range:
        return self.runs[self.group.index]

    @property
    def size(self) -> int:
        return self.runs[-1].stop

    def on(self, axis: int) -> "Shard":
        return replace(self, axis=axis)

    def take(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.axis, self.own.start, len(self.own))

    def all_gather(self, own: Tensor) -> Tensor:
        return all_gather(self.group, own, self.axis, list(map(len, self.runs)))

    def reduce_scatter(self, term: Tensor) -> Tensor:
        """This rank's shard of the sum over the group."""
        group, axis, sizes = self.group, self.axis, list(map(len, self.runs))
        return with_backward(
            term, lambda each: group.reduce_scatter(each, axis, sizes), lambda own: group.all_gather(own, axis, sizes)
        )


Shards = tuple[Shard, ...]  # those of one axis are in order, each within the one before


def shard_axis(axis: int, size: int, groups: Iterable[AxisGroup], evenly: bool = False) -> Shards:
    """By each group in turn, as far as that goes.

    Unequal shards need two indices each, since torch lays out a shard of one otherwise, and ranks must not differ.
    """
    shards, whole, parts = [], size, 1
    for group in (each for each in groups if each.size > 1):
        parts *= group.size
        if not whole or (whole % parts and (evenly or whole < 2 * parts)):
            break
        shards.append(Shard(axis, group, _dealt(size, group.size)))
        size = len(shards[-1].own)
    return tuple(shards)


def shard_rows(shape: Sequence[int], *groups: AxisGroup) -> Shards:
    """Evenly, so that the shards still hold when the rows are flattened together with the next axis."""
    return shard_axis(0, shape[0], groups, evenly=True) if len(shape) > 1 else ()


def full_shape(shape: Sequence[int], shards: Shards) -> list[int]:
    sizes = list(shape)
    for shard in reversed(shards):
        sizes[shard.axis] = shard.size
    return sizes


def span_of(axis: int, size: int, shards: Shards) -> range:
    """The indices of the whole axis that this rank holds."""
    span = range(size)
    for shard in (each for each in shards if each.axis == axis):
        span = span[shard.own.start : shard.own.stop]
    return span


def keeping(shards: Shards, is_kept: Callable[[Shard], bool]) -> Shards:
    """A shard goes together with any that it lies within."""
    return tuple(
        shard
        for index, shard in enumerate(shards)
        if all(is_kept(c) for c in shards[: index + 1] if c.axis == shard.axis)
    )


def common(source: Shards, target: Shards) -> Shards:
    def enclosing(shard: Shard, shards: Shards) -> list[Shard]:
        return [each for each in shards[: shards.index(shard)] if each.axis == shard.axis]

    return keeping(source, lambda shard: shard in target and enclosing(shard, source) == enclosing(shard, target))


def redistribute(own: Tensor, source: Shards, target: Shards) -> Tensor:
    kept = common(source, target)
    for shard in (each for each in reversed(source) if each not in kept):
        own = shard.all_gather(own)
    for shard in (each for each in target if each not in kept):
        own = shard.take(own)
    return own


@lru_cache(maxsize=1024)
def _dealt(size: int, ranks: int) -> tuple[range, ...]:
    return tuple(Dealer([1] * ranks).deal(size))
