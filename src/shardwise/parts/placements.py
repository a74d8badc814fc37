"""Where a part lies in its whole tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shardwise.parts.adjoints import joined, summed
from shardwise.parts.channels import as_summand, take, widen, without_repeats
from shardwise.parts.scope import scope
from shardwise.sharding.ranges import Ranges

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup


class Rows(NamedTuple):
    """An axis that runs over a batch's rows, or over their tokens or heads with the rows outermost.

    Without a line, the rows are a piece of the batch (see `Piece`). They then show their own size, and the mark serves
    only to find the sums over them.
    """

    line: "AxisGroup | None"
    axis: int
    sizes: tuple[int, ...]  # by replica
    copies: int = 1  # of a piece: the replicas that have the very same rows

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def own_size(self) -> int:
        return self.sizes[self.line.index if self.line else 0]

    @property
    def lines(self) -> list["AxisGroup"]:
        return [self.line] if self.line else []

    @property
    def holders(self) -> int:
        """The replicas that get the same sum over these rows."""
        return self.line.size if self.line else self.copies

    @property
    def is_piece(self) -> bool:
        return self.line is None or scope.piece.is_micro_batch

    def on(self, axis: int) -> "Rows":
        return self if axis == self.axis else Rows(self.line, axis, self.sizes, self.copies)

    def resized(self, axis: int, sizes: Sequence[int]) -> "Rows":
        return Rows(self.line, axis, tuple(sizes), self.copies)

    def whole_shape(self, shape: Sequence[int]) -> list[int]:
        whole = list(shape)
        if self.line:
            whole[self.axis] = sum(self.sizes)
        return whole

    def take(self, whole: Tensor) -> Tensor:
        if self.line is None:
            return whole
        return whole.narrow(self.axis, sum(self.sizes[: self.line.index]), self.own_size)

    def gather(self, own: Tensor) -> Tensor:
        return joined(self.line, own, self.axis, self.sizes) if self.line else own

    def true_gradient(self, own: Tensor) -> Tensor:
        """Of the part, from what the backward pass gives it."""
        return own / self.line.size if self.line else own


@dataclass(frozen=True)
class Slicing:
    """One line's division of an axis. Its ranks' ranges may overlap, as where they share a KV head."""

    line: "AxisGroup"
    axis: int
    ranges: tuple[Ranges, ...]  # by rank
    size: int

    @property
    def own(self) -> Ranges:
        return self.ranges[self.line.index]

    def counted(self, own: Tensor) -> Tensor:
        return without_repeats(own, self.axis, self.ranges, self.line.index)[0]

    def gather(self, own: Tensor) -> Tensor:
        return summed(self.line, as_summand(own, self.axis, self.ranges, self.line.index, self.size))


@dataclass(frozen=True)
class Slices:
    """A weight's, or those of anything that is laid out like it."""

    steps: tuple[Slicing, ...]  # each divides what the former left
    first_of: "AxisGroup | None" = None  # for a bias that only that line's first rank adds: the others hold zeros
    # A parallel layer's weight, which the user splits by hand. Only sums and norms of it are the whole's.
    keeps_shape: bool = False
    is_of_stage: bool = False  # other ranks hold other weights of the model

    @property
    def lines(self) -> list["AxisGroup"]:
        return [*filter(None, [self.first_of]), *(step.line for step in self._hidden)]

    @property
    def _hidden(self) -> tuple[Slicing, ...]:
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
            own = step.gather(own)
        return summed(self.first_of, own) if self.first_of else own

    def counted(self, own: Tensor) -> Tensor:
        """Over the ranks, these hold each value once."""
        for step in self.steps:
            own = step.counted(own)
        return own

    def true_gradient(self, own: Tensor) -> Tensor:
        for step in reversed(self.steps):
            own = step.line.all_reduce(widen(own, step.axis, step.own, step.size)) / step.line.size
        return self.take(own / self.first_of.size if self.first_of else own)
