"""Which part of a tensor a rank holds, and moving between such layouts, with gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from torch import Tensor

from shardwise.distributed.axis_group import AxisGroup
from shardwise.parts.adjoints import joined, paired
from shardwise.sharding.ranges import Dealer


class Logits:
    """Marks a head's output, which need not be gathered if it has given a loss."""

    gave_loss = False


@dataclass(frozen=True)
class Cut:
    axis: int  # from 0
    line: AxisGroup
    runs: tuple[range, ...]  # by the line's ranks, within what earlier cuts of the axis have left
    is_stored: bool = False  # of a weight: it saves memory, and is undone for every use
    logits: Logits | None = field(default=None, compare=False)

    @property
    def own(self) -> range:
        return self.runs[self.line.index]

    @property
    def size(self) -> int:
        return self.runs[-1].stop

    def on(self, axis: int) -> "Cut":
        return replace(self, axis=axis)

    def part(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.axis, self.own.start, len(self.own))

    def gathered(self, own: Tensor) -> Tensor:
        return joined(self.line, own, self.axis, list(map(len, self.runs)), is_alike=True)

    def summed(self, partial: Tensor) -> Tensor:
        """This rank's part of the sum over the line."""
        return paired(partial, self._scatter_sum, self._gather)

    def _gather(self, own: Tensor) -> Tensor:
        return self.line.all_gather(own, self.axis, list(map(len, self.runs)))

    def _scatter_sum(self, partial: Tensor) -> Tensor:
        return self.line.reduce_scatter(partial, self.axis, list(map(len, self.runs)))


Cuts = tuple[Cut, ...]  # those of one axis are in order, each within the one before


def divide(axis: int, size: int, lines: Iterable[AxisGroup], evenly: bool = False) -> Cuts:
    """By each line in turn, as far as that goes. A part of one index has no strides to speak of, so torch would
    treat it otherwise than a longer one. Unequal parts therefore need two each."""
    cuts, whole, parts = [], size, 1
    for line in (each for each in lines if each.size > 1):
        parts *= line.size
        if not whole or (whole % parts and (evenly or whole < 2 * parts)):
            break
        cuts.append(Cut(axis, line, _dealt(size, line.size)))
        size = len(cuts[-1].own)
    return tuple(cuts)


def rows_of(shape: Sequence[int], *lines: AxisGroup) -> Cuts:
    """Evenly, so that the cuts still hold when the rows are flattened together with the next axis."""
    return divide(0, shape[0], lines, evenly=True) if len(shape) > 1 else ()


def shape_before(shape: Sequence[int], cuts: Cuts) -> list[int]:
    sizes = list(shape)
    for cut in reversed(cuts):
        sizes[cut.axis] = cut.size
    return sizes


def span_of(axis: int, size: int, cuts: Cuts) -> range:
    """The indices of the whole axis that this rank holds."""
    span = range(size)
    for cut in (each for each in cuts if each.axis == axis):
        span = span[cut.own.start : cut.own.stop]
    return span


def keeping(cuts: Cuts, is_kept: Callable[[Cut], bool]) -> Cuts:
    """A cut goes together with any that it lies within."""
    return tuple(
        cut for index, cut in enumerate(cuts) if all(is_kept(c) for c in cuts[: index + 1] if c.axis == cut.axis)
    )


def common(source: Cuts, target: Cuts) -> Cuts:
    def enclosing(cut: Cut, cuts: Cuts) -> list[Cut]:
        return [each for each in cuts[: cuts.index(cut)] if each.axis == cut.axis]

    return keeping(source, lambda cut: cut in target and enclosing(cut, source) == enclosing(cut, target))


def move(own: Tensor, source: Cuts, target: Cuts) -> Tensor:
    kept = common(source, target)
    for cut in (each for each in reversed(source) if each not in kept):
        own = cut.gathered(own)
    for cut in (each for each in target if each not in kept):
        own = cut.part(own)
    return own


@lru_cache(maxsize=1024)
def _dealt(size: int, ranks: int) -> tuple[range, ...]:
    return tuple(Dealer([1] * ranks).deal(size))
