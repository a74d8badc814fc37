"""The plan of any torch module: which rank holds which ranges of each weight."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardwise.sharding.ranges import total_length
from shardwise.sharding.regions import Region, Split, Weight, pattern_of
from shardwise.sharding.sizes import format_bytes
from shardwise.sharding.tensor_plan import TensorPlan


@dataclass(frozen=True, repr=False)
class ModulePlan:
    """Users get it wrapped in a `Plan`."""

    model: str  # the name of its class
    tp: int
    weights: dict[str, Weight]
    regions: dict[str, Region]
    reasons: dict[str, str]  # why a matrix is in no region
    checked: frozenset[Any] = field(default=frozenset(), compare=False)  # the operations that ran on split values

    @cached_property
    def splits(self) -> dict[str, Split]:
        return {name: split for region in self.regions.values() for name, split in region.weights.items()}

    @property
    def has_full_width(self) -> bool:
        return any(region.full_width for region in self.regions.values())

    @property
    def sharded_fraction(self) -> float:
        counted = {name: weight.bytes for name, weight in self.weights.items() if weight.counted}
        return sum(size for name, size in counted.items() if self._is_split(name)) / max(1, sum(counted.values()))

    @property
    def bytes_per_rank(self) -> list[int]:
        held = [(self.tensor(name), each) for name, each in self.weights.items() if not each.tied_to]
        return [sum(weight.bytes_of(tensor.selection(rank)) for tensor, weight in held) for rank in range(self.tp)]

    @property
    def parameters_read(self) -> int:
        held = [self.tensor(name) for name, each in self.weights.items() if not each.tied_to]
        return sum(math.prod(tensor.local_shape(rank)) for tensor in held for rank in range(self.tp))

    def tensor(self, name: str) -> TensorPlan:
        split = self.splits.get(name)
        return TensorPlan(self.weights[name].shape, {split.axis: split.ranges} if split and split.ranges else {})

    def summary(self) -> Iterator[str]:
        yield f"{self.model} on {self.tp} ranks: {self.sharded_fraction:.1%} of the layers' matrices is split"
        yield "Weights on each rank: " + ", ".join(map(format_bytes, self.bytes_per_rank))
        splits = _by_pattern(
            (name, (split.style + ", full width" * region.full_width, self.weights[name].shape[split.axis]))
            for region in self.regions.values()
            for name, split in region.weights.items()
            if split.ranges and len(self.weights[name].shape) > 1
        )
        whole = _by_pattern(
            (name, self.reasons.get(name, "the plan does not split it"))
            for name, weight in self.weights.items()
            if name not in self.splits and not weight.tied_to and (weight.counted or name in self.reasons)
        )
        width = max((len(label) for label, _, _ in splits + whole), default=0)
        yield from ["", "Split:"] * bool(splits)
        for label, (style, size), names in splits:
            parts = " + ".join(str(total_length(ranges)) for ranges in self.splits[names[0]].ranges)
            yield f"  {label:<{width}}  {style}: {parts} of {size}"
        yield from ["", "Whole on every rank:"] * bool(whole)
        for label, reason, names in whole:
            yield f"  {label:<{width}}  {format_bytes(sum(self.weights[name].bytes for name in names))}: {reason}"

    def _is_split(self, name: str) -> bool:
        tensor = self.tensor(name)
        is_gathered = name in self.splits and self.splits[name].style == "gathered"
        return not is_gathered and all(tensor.local_shape(rank) != tensor.shape for rank in range(self.tp))


def _by_pattern(entries: Iterable[tuple[str, Any]]) -> list[tuple[str, Any, list[str]]]:
    """Joins the entries of layers that say the same: (label, what they say, names)."""
    groups = defaultdict(list)
    for name, says in entries:
        groups[pattern_of(name), says].append(name)
    return [
        (f"{pattern} (x{len(names)})" if len(names) > 1 else names[0], says, names)
        for (pattern, says), names in groups.items()
    ]
