"""Keeping a script that sums its metrics over the replicas from counting twice what is already the whole batch's."""

import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.errors import InvalidArgument

if TYPE_CHECKING:
    from shardwise.collectives.lines import Line


@dataclass
class _Tally:
    """The numbers that one place in a script has got from whole batches."""

    is_total: bool
    last: Any = 0
    sum: Any = 0
    by_rows: Any = 0
    times: int = 0


@dataclass
class Ledger:
    """A Python number bears no mark, so a metric is known by its value: one that a place got, or the sum of them."""

    has_totals: bool = False  # whether the script's own code has seen rows or totals of a whole batch
    rows: int = 0  # of the batch that the model got last
    _tallies: dict[tuple[int, bool], _Tally] = field(default_factory=dict)
    _is_spent: bool = False

    def note_rows(self) -> None:
        self._begin()
        self.has_totals = True

    def note(self, value: Tensor | int, is_total: bool) -> None:
        if isinstance(value, Tensor) and value.numel() != 1:
            return
        self._begin()
        value = value.detach().reshape(()).cpu().double() if isinstance(value, Tensor) else value
        tally = self._tallies.setdefault((_place_in_script(), is_total), _Tally(is_total))
        tally.last, tally.sum, tally.by_rows = value, tally.sum + value, tally.by_rows + value * self.rows
        tally.times += 1

    def shares(self, values: Tensor, replicas: "Line") -> Tensor | None:
        """What this replica should add to a sum over all of them, if that is not `values`."""
        self._is_spent = True
        if not self.has_totals or not _is_everywhere(values.tolist(), replicas):
            return None
        tallies = self._tallies.values()
        totals = [0, *(n for each in tallies for n in ((each.last, each.sum) if each.is_total else (each.by_rows,)))]
        means = [n for each in tallies if not each.is_total for n in (each.last, each.sum, each.sum / each.times)]
        is_total = []
        for value in values.flatten().tolist():
            is_total.append(_is_among(value, totals))
            if not is_total[-1] and not _is_among(value, means):
                raise refusal("all_reduce")
        return (
            values.masked_fill(torch.tensor(is_total).view(values.shape).to(values.device), 0)
            if replicas.index
            else None
        )

    def check_gathered(self, operation: str, value: Any, replicas: "Line") -> None:
        self._is_spent = True
        if self.has_totals and _is_everywhere(value, replicas):
            raise refusal(operation)

    def _begin(self) -> None:
        if self._is_spent:  # the script has combined what it had, and now counts anew
            self._tallies, self.has_totals, self._is_spent = {}, False, False


ledger = Ledger()


def refusal(operation: str) -> InvalidArgument:
    return InvalidArgument(
        f"torch.distributed.{operation} was given a value that already covers the rows of every replica, as all that "
        "is computed from mesh.split_batch's result does, so it would be counted twice. Use the value as it is."
    )


def _place_in_script() -> int:
    return hash(tuple(line for _, line in traceback.walk_stack(None)))


def _is_everywhere(value: Any, replicas: "Line") -> bool:
    return len(set(replicas.gather_objects(repr(value)))) == 1


def _is_among(value: float, numbers: Sequence[Any]) -> bool:
    return any(math.isclose(value, float(each), rel_tol=1e-5) for each in numbers)
