"""Keeping a script that sums its metrics over the replicas from counting twice what is already the whole batch's."""

import math
import operator
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from shardwise.errors import InvalidArgument

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup

_MOST_BATCHES = 100_000
_MOST_METRICS = 1 << 16  # a larger tensor is no metric


@dataclass
class MetricTracker:
    """A Python number bears no mark, so a metric is known by its value. Each place in the script has the list of
    numbers that it got from whole batches, and a metric is the last of them, their sum, or a weighted sum."""

    has_totals: bool = False  # whether the script's own code has seen rows or totals of a whole batch
    _lists: dict[tuple[int, bool], deque[float]] = field(default_factory=dict)  # by place, and whether of totals
    _is_spent: bool = False

    def note_rows(self) -> None:
        self._begin()
        self.has_totals = True

    def note(self, value: Tensor | int, is_total: bool) -> None:
        if isinstance(value, int) or value.numel() == 1:
            self._begin()
            place = hash(tuple(line for _, line in traceback.walk_stack(None)))
            number = value if isinstance(value, int) else value.item()
            self._lists.setdefault((place, is_total), deque(maxlen=_MOST_BATCHES)).append(number)

    def counted_already(self, values: Tensor, replicas: "AxisGroup") -> Tensor | None:
        """Which of the values that a script is about to sum over the replicas are totals of them all."""
        self._is_spent = True
        if not self.has_totals or values.numel() > _MOST_METRICS:
            return None
        totals, means = self._totals(), self._means()
        by_entry = zip(*replicas.gather_objects(values.flatten().tolist()), strict=True)
        wholes = [each[0] if len(set(each)) == 1 else 0 for each in by_entry]
        if any(each and _is_among(each, means) for each in wholes) or not any(
            _is_among(each, totals) for each in wholes if each
        ):
            means += map(len, self._of_kind(False))  # the number of batches, by which a script divides their sum
        found = [bool(each) and _is_among(each, totals) for each in wholes]
        if any(each and is_total == _is_among(each, means) for each, is_total in zip(wholes, found, strict=True)):
            raise refusal("all_reduce")
        return torch.tensor(found, device=values.device).view(values.shape)

    def check_gathered(self, operation: str, value: Any, replicas: "AxisGroup") -> None:
        self._is_spent = True
        if not self.has_totals:
            return
        entries = tree_leaves(value, is_leaf=lambda each: isinstance(each, list))
        entries = [each.tolist() if isinstance(each, Tensor) else each for each in entries]
        suspects = {repr(each) for each in entries if each and (isinstance(each, list) or self._is_total(each))}
        if set.intersection(*replicas.gather_objects(suspects)):
            raise refusal(operation)

    def _is_total(self, value: Any) -> bool:
        return isinstance(value, int | float) and _is_among(value, self._totals())

    def _of_kind(self, is_total: bool) -> list[deque[float]]:
        return [each for (_, kind), each in self._lists.items() if kind == is_total]

    def _totals(self) -> list[float]:
        counts, means = self._of_kind(True), self._of_kind(False)
        weighted = [sum(map(operator.mul, a, b)) for a in counts for b in means if len(a) == len(b)]
        return [*weighted, *(each[-1] for each in counts), *map(sum, counts)]

    def _means(self) -> list[float]:
        means = self._of_kind(False)
        return [number for each in means for number in (each[-1], sum(each), sum(each) / len(each))]

    def _begin(self) -> None:
        if self._is_spent:  # the script has combined what it had, and now counts anew
            self._lists, self.has_totals, self._is_spent = {}, False, False


metrics = MetricTracker()


def refusal(operation: str) -> InvalidArgument:
    return InvalidArgument(
        f"torch.distributed.{operation} was given a value that already covers the rows of every replica, as all that "
        "is computed from mesh.split_batch's result does, so it would be counted twice. Use the value as it is."
    )


def _is_among(value: float, numbers: Sequence[float]) -> bool:
    return any(math.isclose(value, each, rel_tol=1e-5) for each in numbers)
