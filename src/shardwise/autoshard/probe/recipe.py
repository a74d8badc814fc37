"""How one kind of region is split. It is worked out on the first layer that has it, and serves the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from shardwise.autoshard.probe import attributes
from shardwise.autoshard.probe.attributes import GROUP_SIZE, GROUPS, HEADS, Counts, Formula, Rules
from shardwise.autoshard.probe.calls import Call
from shardwise.autoshard.probe.candidates import Candidate
from shardwise.autoshard.probe.check import Check
from shardwise.autoshard.probe.needs import NORM_INPUT, Needs, Unsplittable
from shardwise.autoshard.probe.trace import Trace
from shardwise.sharding.ranges import Dealer, deal_heads, scaled, total_length
from shardwise.sharding.regions import Region, Split, Style, Weight, join, owner_of
from shardwise.tensors.module_tree import list_weights


@dataclass(frozen=True)
class Way:
    rules: Rules
    full_width: bool
    rotates: bool  # whether leftover heads go to other ranks in each layer


class Recipe:
    """Names are relative to the scope."""

    def __init__(self, scope: nn.Module, call: Call, first: Candidate, trace: Trace, shares: Sequence[float]) -> None:
        self._scope, self._call, self._shares = scope, call, shares
        self._weights = list_weights(scope)
        self._row = first.relative(first.row)
        [(self._row_axis, _)] = trace.usage[first.row].axes
        self._needs = needs = Needs(scope, call, self._row)
        self._heads, self._groups = needs.width // needs.unit, needs.width // needs.group
        self._styles: dict[str, tuple[Style, int]] = {}
        for name, axis in needs.axes:
            usage = trace.usage.get(join(first.scope, name))
            if join(first.scope, name) in first.columns:
                if usage and {axis} == {output for _, output in usage.axes}:
                    self._styles[name] = "column", axis
            elif axis != NORM_INPUT and not (usage and usage.axes):  # other matrices also feed something else
                self._styles[name] = "sliced", axis
        self.columns = [name for name, (style, _) in self._styles.items() if style == "column"]
        if not self.columns:
            raise Unsplittable("each channel that the next matrix reads needs all of its outputs")
        self._owners = [scope.get_submodule(owner_of(name)) for name in self._styles]
        if any(isinstance(each, nn.SyncBatchNorm) for each in self._owners):
            raise Unsplittable("a SyncBatchNorm would mix the statistics of the ranks' different channels")

    def ways(self) -> Iterator[Way]:
        """Those that work on this layer, best first."""
        integers = attributes.integers_read(self._scope, self._call)
        runs = self.deal(Dealer(self._shares))
        for full_width in (False, True) if self._may_be_full_width() else (False,):
            if full_width:  # only the matrices' own modules see slices
                owners = {owner_of(name) for name in [*self.columns, self._row]}
                integers = {path: value for path, value in integers.items() if owner_of(path) in owners}
            whole, by_rank = self._counts(range(self._heads)), [self._counts(run) for run in runs]
            rules = attributes.find_rules(integers, whole, by_rank, self._needs.unit, self._trial(runs, full_width))
            if rules is not None:
                yield Way(rules, full_width, rotates=True)
                if not full_width:  # layers may hand each other something that has one entry for each head
                    yield Way(rules, full_width, rotates=False)
                    yield Way(rules | self._unread_head_counts(integers), full_width, rotates=False)

    def deal(self, dealer: Dealer) -> list[range]:
        return deal_heads(dealer, self._heads, self._groups)

    def region(self, way: Way, runs: list[range], prefix: str, weights: Mapping[str, Weight]) -> Region:
        """For the layer at `prefix`, which may lack a table that the first layer has."""
        channels = [scaled(run, self._needs.unit) for run in runs]
        owners = {owner_of(name) for name in self.columns}
        splits = {
            name: Split(style, axis, tuple(self._needs.ranges((name, axis), each) for each in channels))
            for name, (style, axis) in self._styles.items()
            if not way.full_width or owner_of(name) in owners
        }
        splits[self._row] = Split("row", self._row_axis, tuple((each,) for each in channels))
        for name, _ in self._scope.get_submodule(owner_of(self._row)).named_parameters(owner_of(self._row), False):
            if name not in splits and name not in self._needs.used:
                splits[name] = Split("once")
        values = attributes.values_by_rank(way.rules, [self._counts(run) for run in runs])
        norms = {
            join(prefix, name): tuple(self._needs.ranges((name, axis), each) for each in channels)
            for name, axis in self._needs.axes
            if axis == NORM_INPUT
        }
        return Region(
            {join(prefix, name): split for name, split in splits.items() if join(prefix, name) in weights},
            {join(prefix, path): by_rank for path, by_rank in values.items()},
            norms,
            way.full_width,
        )

    def _may_be_full_width(self) -> bool:
        """Only the last axis is widened. And the zeros in other ranks' channels would spoil running statistics."""
        has_statistics = any(getattr(each, "track_running_stats", False) for each in self._owners)
        return self._needs.channel_axis == -1 and not has_statistics

    def _unread_head_counts(self, read: Mapping[str, int]) -> Rules:
        """Other layers may read these, as when they make zeros in place of a table that only the first layer has."""
        unread = (name for name, value in vars(self._scope).items() if type(value) is int and name not in read)
        counts = (name for name in unread if "heads" in name and vars(self._scope)[name] == self._heads)
        return dict.fromkeys(counts, Formula(HEADS, 1))

    def _counts(self, run: range) -> Counts:
        size = min(len(run), self._heads // self._groups)
        channels = scaled(run, self._needs.unit)
        lengths = {
            f"length of {name}": total_length(self._needs.ranges((name, axis), channels))
            for name, (_, axis) in self._styles.items()
        }
        return {HEADS: len(run), GROUPS: len(run) // size, GROUP_SIZE: size, **lengths}

    def _trial(self, runs: list[range], full_width: bool) -> Callable[[Rules], bool]:
        def regions(rules: Rules) -> dict[str, Region]:
            return {"": self.region(Way(rules, full_width, rotates=False), runs, "", self._weights)}

        check = Check(self._scope, self._weights, regions({}), [self._call], first_sum_only=True)
        return lambda rules: not check.first_failures(regions(rules), len(runs))
