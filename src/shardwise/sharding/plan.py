"""The plan of any module, as a document: its figures, its text and its JSON."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from shardwise.errors import InvalidArgument, explained
from shardwise.sharding import plan_json
from shardwise.sharding.ranges import total_length
from shardwise.sharding.regions import Region, Split, Weight
from shardwise.sharding.sizes import format_bytes
from shardwise.sharding.tensor_plan import TensorPlan


@dataclass(frozen=True, repr=False)
class Plan:
    """Which rank holds what of a model. Get one from `shardwise.plan` or `Plan.from_json`, and print it."""

    _model: str
    tp: int
    _weights: dict[str, Weight]
    _regions: dict[str, Region]
    _reasons: dict[str, str]  # why a matrix is in no region
    _checked: frozenset[Any] = field(default=frozenset(), compare=False)  # the operations that ran on split values

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        return cls(*plan_json.read(text))

    def to_json(self) -> str:
        return plan_json.write(self._model, self.tp, self._weights, self._regions, self._reasons)

    @property
    def sharded_fraction(self) -> float:
        """The share of the bytes of the repeated layers' matrices that no rank holds whole."""
        counted = {name: weight.bytes for name, weight in self._weights.items() if weight.counted}
        return sum(size for name, size in counted.items() if self._is_split(name)) / max(1, sum(counted.values()))

    @property
    def bytes_per_rank(self) -> list[int]:
        held = [(self._tensor(name), each) for name, each in self._weights.items() if not each.tied_to]
        return [sum(weight.bytes_of(tensor.selection(rank)) for tensor, weight in held) for rank in range(self.tp)]

    @property
    def _parameters_read(self) -> int:
        held = [self._tensor(name) for name, each in self._weights.items() if not each.tied_to]
        return sum(math.prod(tensor.local_shape(rank)) for tensor in held for rank in range(self.tp))

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    @cached_property
    def _splits(self) -> dict[str, Split]:
        return {name: split for region in self._regions.values() for name, split in region.weights.items()}

    def _tensor(self, name: str) -> TensorPlan:
        split = self._splits.get(name)
        return TensorPlan(self._weights[name].shape, {split.axis: split.ranges} if split and split.ranges else {})

    def _is_split(self, name: str) -> bool:
        tensor = self._tensor(name)
        is_gathered = name in self._splits and self._splits[name].style == "gathered"
        return not is_gathered and all(tensor.local_shape(rank) != tensor.shape for rank in range(self.tp))

    def _lines(self) -> Iterator[str]:
        yield f"{self._model} on {self.tp} ranks: {self.sharded_fraction:.1%} of the layers' matrices is split"
        yield "Weights on each rank: " + ", ".join(map(format_bytes, self.bytes_per_rank))
        splits = _by_pattern(
            (name, (split.style + ", full width" * region.full_width, self._weights[name].shape[split.axis]))
            for region in self._regions.values()
            for name, split in region.weights.items()
            if split.ranges and len(self._weights[name].shape) > 1
        )
        whole = _by_pattern(
            (name, self._reasons.get(name, "the plan does not split it"))
            for name, weight in self._weights.items()
            if name not in self._splits and not weight.tied_to and (weight.counted or name in self._reasons)
        )
        width = max((len(label) for label, _, _ in splits + whole), default=0)
        yield from ["", "Split:"] * bool(splits)
        for label, (style, size), names in splits:
            parts = " + ".join(str(total_length(ranges)) for ranges in self._splits[names[0]].ranges)
            yield f"  {label:<{width}}  {style}: {parts} of {size}"
        yield from ["", "Whole on every rank:"] * bool(whole)
        for label, reason, names in whole:
            yield f"  {label:<{width}}  {format_bytes(sum(self._weights[name].bytes for name in names))}: {reason}"


def read_plan(given: object) -> Plan:
    if isinstance(given, Plan):
        return given
    if isinstance(given, dict):
        return Plan.from_json(json.dumps(given))
    if isinstance(given, str) and given.lstrip().startswith("{"):
        return Plan.from_json(given)
    if not isinstance(given, str | os.PathLike):
        raise InvalidArgument(f"plan must be a Plan, its JSON as text or as a dict, or a file's path, not {given!r}.")
    with explained(f"The plan {given} cannot be read", InvalidArgument):
        return Plan.from_json(Path(given).read_bytes())


def pattern_of(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _by_pattern(entries: Iterable[tuple[str, Any]]) -> list[tuple[str, Any, list[str]]]:
    """Joins the entries of layers that say the same: (label, what they say, names)."""
    groups = defaultdict(list)
    for name, says in entries:
        groups[pattern_of(name), says].append(name)
    return [
        (f"{pattern} (x{len(names)})" if len(names) > 1 else names[0], says, names)
        for (pattern, says), names in groups.items()
    ]
