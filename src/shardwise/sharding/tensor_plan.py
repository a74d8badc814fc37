"""Which index ranges of each tensor each rank holds."""

from dataclasses import dataclass, field

from shardwise.sharding.ranges import Ranges, total_length


@dataclass(frozen=True)
class TensorPlan:
    """A rank holds its ranges of each split axis, joined in order, and all of the other axes."""

    shape: tuple[int, ...]
    splits: dict[int, tuple[Ranges, ...]] = field(default_factory=dict)  # axis -> ranges by rank

    def selection(self, rank: int) -> tuple[Ranges, ...]:
        return tuple(
            self.splits[axis][rank] if axis in self.splits else (range(size),) for axis, size in enumerate(self.shape)
        )

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return tuple(map(total_length, self.selection(rank)))
