"""Placements: where the local shard lies in its whole tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shardwise.global_tensor.collectives import all_gather, all_reduce
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.slicing import as_summand, take, widen, without_repeats
from shardwise.global_tensor.tensor import placement_of
from shardwise.sharding.ranges import Ranges

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup


class BatchShard(NamedTuple):
    """An axis that runs over a batch's rows, or over their tokens or heads with the rows outermost.

    Without a group, the rows are those of a `LocalBatch`. They then show their own size, and the placement serves only
    to find the sums over them.
    """

    group: "AxisGroup | None"
    axis: int
    sizes: tuple[int, ...]  # by replica
    copies: int = 1  # of a local batch: the replicas that have the very same rows

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def own_size(self) -> int:
        return self.sizes[self.group.index if self.group else 0]

    @property
    def groups(self) -> list["AxisGroup"]:
        return [self.group] if self.group else []

    @property
    def holders(self) -> int:
        """The replicas that get the same sum over these rows."""
        return self.group.size if self.group else self.copies

    @property
    def is_local_batch(self) -> bool:
        return self.group is None or scope.batch.is_micro_batch

    def on(self, axis: int) -> "BatchShard":
        return self if axis == self.axis else BatchShard(self.group, axis, self.sizes, self.copies)

    def resized(self, axis: int, sizes: Sequence[int]) -> "BatchShard":
        return BatchShard(self.group, axis, tuple(sizes), self.copies)

    def whole_shape(self, shape: Sequence[int]) -> list[int]:
        whole = list(shape)
        if self.group:
            whole[self.axis] = sum(self.sizes)
        return whole

    def take(self, whole: Tensor) -> Tensor:
        if self.group is None:
            return whole
        return whole.narrow(self.axis, sum(self.sizes[: self.group.index]), self.own_size)

    def gather(self, own: Tensor) -> Tensor:
        return all_gather(self.group, own.contiguous(), self.axis, self.sizes) if self.group else own

    def true_gradient(self, own: Tensor) -> Tensor:
        """Of the shard, from what the backward pass gives it."""
        return own / self.group.size if self.group else own


def is_batch_shard(value: object) -> bool:
    return type(placement_of(value)) is BatchShard


@dataclass(frozen=True)
class AxisShard:
    """One group's division of an axis. Its ranks' ranges may overlap, as where they share a KV head."""

    group: "AxisGroup"
    axis: int
    ranges: tuple[Ranges, ...]  # by rank
    size: int

    @property
    def own(self) -> Ranges:
        return self.ranges[self.group.index]


@dataclass(frozen=True)
class WeightShard:
    """A weight's, or those of anything that is laid out like it."""

    steps: tuple[AxisShard, ...]  # each divides what the former left
    first_of: "AxisGroup | None" = None  # for a bias that only that group's first rank adds: the others hold zeros
    # A parallel layer's weight, which the user splits by hand. Only sums and norms of it are the whole's.
    keeps_shape: bool = False
    is_of_stage: bool = False  # other ranks hold other weights of the model

    @property
    def groups(self) -> list["AxisGroup"]:
        return [*filter(None, [self.first_of]), *(step.group for step in self._hidden)]

    @property
    def _hidden(self) -> tuple[AxisShard, ...]:
        return () if self.keeps_shape else self.steps

    def whole_shape(self, shape: Sequence[int]) -> list[int]:
        whole = list(shape)
        for step in reversed(self._hidden):
            whole[step.axis] = step.size
        return whole

    def take(self, whole: Tensor) -> Tensor:
        own = torch.zeros_like(whole) if self.first_of and self.first_of.index else whole
        for step in self._hidden:
            own = take(own, step.axis, step.own)
        return own

    def gather(self, own: Tensor) -> Tensor:
        for step in reversed(self._hidden):
            own = all_reduce(step.group, as_summand(own, step.axis, step.ranges, step.group.index, step.size))
        return all_reduce(self.first_of, own) if self.first_of else own

    def counted(self, own: Tensor) -> Tensor:
        """Over the ranks, these hold each value once."""
        for step in self.steps:
            own, _ = without_repeats(own, step.axis, step.ranges, step.group.index)
        return own

    def true_gradient(self, own: Tensor) -> Tensor:
        for step in reversed(self.steps):
            own = step.group.all_reduce(widen(own, step.axis, step.own, step.size)) / step.group.size
        return self.take(own / self.first_of.size if self.first_of else own)
