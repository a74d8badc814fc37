"""The numerical check. Each rank's real slices and wiring run in turn, and their sums must be the unsplit values.

Every all-reduce hands back the same seeded noise, in the unsplit run too. So no rank waits for another,
one region's fault cannot spoil the next, and only a small sketch of each value is kept.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.probe.calls import Call, Stop, headline
from shardwise.autoshard.probe.recorder import Recorder
from shardwise.autoshard.probe.stand_in import Use, noise, take_part
from shardwise.nn.watch import Operation, users_modules
from shardwise.nn.wiring import Reduce, wire
from shardwise.sharding.regions import Region, Weight, owner_of
from shardwise.tensors.module_tree import copy_structure, replace_tensors

_TOLERANCE = 2e-4  # of a value's norm; rounding gives about 1e-6, and one lost channel in 100,000 gives 3e-3
_Key = tuple[int, str, int]  # call, site, and which time the call got there


@dataclass(frozen=True)
class Failure:
    region: str | None  # None if there is no telling
    what: str
    is_mismatch: bool = False  # otherwise there were no values to compare


@dataclass(frozen=True)
class _Sketch:
    shape: torch.Size
    values: Tensor

    @staticmethod
    def of(tensor: Tensor) -> "_Sketch":
        rows = torch.atleast_2d(tensor.real if tensor.is_complex() else tensor).float()
        return _Sketch(tensor.shape, rows @ noise((rows.shape[-1], 4), "sketch"))

    def distance(self, expected: "_Sketch") -> float:
        return float((self.values - expected.values).norm() / expected.values.norm().clamp(min=1e-30))


class Check:
    """The unsplit run of some calls, which any ranges for the same regions can be held against."""

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Weight],
        regions: Mapping[str, Region],
        calls: Sequence[Call],
        first_sum_only: bool = False,
        records: bool = False,
    ) -> None:
        self.operations: set[Operation] = set()  # with `records`, what the ranks did with split values
        self.differences: set[Literal["shape", "values"]] = set()  # between a rank's outputs and the unsplit ones
        self._records = records
        self._model, self._weights, self._first_sum_only = model, weights, first_sum_only
        self._expected: dict[_Key, _Sketch] = {}
        self._statistics: dict[_Key, Tensor] = {}
        self._outputs: dict[int, list[_Sketch]] = {}
        self._calls = dict(enumerate(calls))
        self._call, self._visits = 0, Counter[str]()
        unsplit = self._rank({name: each.on_one_rank(weights) for name, each in regions.items()}, 0, self._expect)
        for index in list(self._calls):
            try:
                self._outputs[index] = self._run(unsplit, index, lambda use: None)
            except Exception:  # a made-up input that the model does not take
                del self._calls[index]

    def first_failures(self, regions: Mapping[str, Region], ranks: int) -> list[Failure]:
        region_of = {key: name for name, region in regions.items() for key in region.weights}
        sites = {owner_of(key): name for key, name in region_of.items()}
        sites |= {site: name for name, region in regions.items() for site in region.norms}
        sums: dict[_Key, _Sketch] = {}
        counts = Counter[_Key]()
        latest: str | None = None  # the region that ran last

        def observe(use: Use) -> None:
            nonlocal latest
            latest = region_of.get(use.name, latest)

        def add(key: _Key, partial: Tensor, _is_statistic: bool) -> None:
            sketch = _Sketch.of(partial)
            if key not in self._expected or sketch.shape != self._expected[key].shape:
                raise ValueError(f"{key[1]} gives the shape {list(sketch.shape)}, unlike the unsplit model")
            sums[key] = _Sketch(sketch.shape, sketch.values + sums[key].values) if key in sums else sketch
            counts[key] += 1

        self.differences = set()
        for rank in range(ranks):
            try:
                model = self._rank(regions, rank, add)
                if self._records:
                    Recorder(model, regions, self.operations)
                for index in self._calls:
                    self.differences.update(_differences(self._run(model, index, observe), self._outputs[index]))
            except Exception as error:
                return [Failure(latest, f"rank {rank} raises {headline(error)}")]
        found = self._compare(regions, sums, counts, ranks)
        failures = [Failure(sites[site], what, is_mismatch) for site, what, is_mismatch in found]
        return failures or [Failure(None, "the model's output differs", True)] * bool(self.differences)

    def _compare(
        self, regions: Mapping[str, Region], sums: dict[_Key, _Sketch], counts: Counter[_Key], ranks: int
    ) -> Iterator[tuple[str, str, bool]]:
        checked = set()
        for key, expected in self._expected.items():
            if key[0] not in self._calls:
                continue
            if counts[key] != ranks:
                yield key[1], "not every rank reaches its sum", True
            elif not (distance := sums[key].distance(expected)) <= _TOLERANCE:
                yield key[1], f"the ranks' sum differs from the unsplit result by {distance:.2%}", True
            elif expected.values.any():
                checked.add(key[1])
        for region in regions.values():
            sites = [owner_of(name) for name in region.styled("row", "embedding", "gathered")]
            if not checked.intersection(sites):
                yield sites[0], "no input gave it values to compare", False

    def _expect(self, key: _Key, value: Tensor, is_statistic: bool) -> None:
        self._expected[key] = _Sketch.of(value)
        if is_statistic:
            self._statistics[key] = value.clone()

    def _rank(
        self, regions: Mapping[str, Region], rank: int, record: Callable[[_Key, Tensor, bool], None]
    ) -> nn.Module:
        splits = {name: split for region in regions.values() for name, split in region.weights.items()}

        def part(name: str, tensor: Tensor) -> Tensor:
            if name not in splits:
                return tensor
            if splits[name].style == "once":
                return torch.zeros(tensor.shape, dtype=tensor.dtype) if rank else tensor
            return take_part(tensor, splits[name].axis, splits[name].ranges[rank])

        def reduce(partial: Tensor, site: str, is_statistic: bool = False) -> Tensor:
            key = (self._call, site, self._visits[site])
            self._visits[site] += 1
            record(key, partial, is_statistic)
            if self._first_sum_only and not is_statistic:
                raise Stop
            return (self._statistics[key] if is_statistic else noise(partial.shape, *key)).to(partial.dtype, copy=True)

        model = replace_tensors(copy_structure(self._model), part)
        modules = dict(model.named_modules())
        for region in regions.values():
            self._wire(modules, region, rank, reduce)
        return model

    def _wire(self, modules: Mapping[str, nn.Module], region: Region, rank: int, reduce: Reduce) -> None:
        wire(modules, region, self._weights, rank, reduce)

    def _run(self, model: nn.Module, index: int, observe: Callable[[Use], None]) -> list[_Sketch]:
        self._call, self._visits = index, Counter()
        outputs = list(tensors_in(self._calls[index].run(model, observe)))
        # A module may leave a penalty or a statistic in an attribute, for the user to read.
        kept = (value for each in users_modules(model) for value in vars(each).values() if isinstance(value, Tensor))
        return [_Sketch.of(each.nan_to_num(0, 0, 0)) for each in outputs + [each for each in kept if not each.ndim]]


def _differences(outputs: list[_Sketch], expected: list[_Sketch]) -> Iterator[Literal["shape", "values"]]:
    if len(outputs) != len(expected):
        yield "values"
    for ours, theirs in zip(outputs, expected, strict=False):
        if ours.shape != theirs.shape:
            yield "shape"
        elif ours.distance(theirs) > _TOLERANCE:
            yield "values"
