"""Checking a plan as XLA devices run it: padded to equal shapes, and wired the same on every rank."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from shardwise.autoshard.probe.check import Check
from shardwise.autoshard.probe.subject import Subject
from shardwise.nn.uniform_wiring import index_maps, layouts_of, padded, wire_alike
from shardwise.nn.wiring import Reduce, attention_of
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import total_length
from shardwise.sharding.regions import Region, pattern_of


class _AlikeCheck(Check):
    def _wire(self, modules: Mapping[str, nn.Module], region: Region, rank: int, reduce: Reduce) -> None:
        places = {site: index_maps(layout, rank) for site, layout in layouts_of(region, self._weights).items()}
        wire_alike(modules, region, places, reduce)


def padded_plan(plan: ModulePlan) -> ModulePlan:
    return replace(plan, regions={name: padded(region) for name, region in plan.regions.items()})


def paddable(plan: ModulePlan, subject: Subject) -> ModulePlan:
    """Without the regions that cannot be padded, and with the reason for each."""
    regions, reasons = padded_plan(plan).regions, dict(plan.reasons)
    modules = dict(subject.model.named_modules())
    for name in [name for name, region in regions.items() if attention_of(modules, region) is not None]:
        matrices = (each for each in regions.pop(name).weights if each in subject.matrices)
        reasons |= dict.fromkeys(matrices, "nn.MultiheadAttention is not split on XLA devices")
    while fault := _fault(regions, subject, plan.tp):
        kinds: dict[str, dict[str, Region]] = defaultdict(dict)
        for name, region in regions.items():
            kinds[pattern_of(name)][name] = region
        faults = {kind: what for kind, alike in kinds.items() if (what := _fault(alike, subject, plan.tp))}
        for kind, what in (faults or {list(kinds)[-1]: fault}).items():  # or they fail only together
            matrices = (each for name in kinds[kind] for each in regions.pop(name).weights if each in subject.matrices)
            reasons |= dict.fromkeys(matrices, f"XLA devices need equal shapes, and with its region padded, {what}")
    return replace(plan, regions={name: plan.regions[name] for name in regions}, reasons=reasons)


def _fault(regions: Mapping[str, Region], subject: Subject, ranks: int) -> str | None:
    if not all(map(_has_equal_shapes, regions.values())):
        return "the ranks' parts still differ"
    if not regions:
        return None
    check = _AlikeCheck(subject.model, subject.weights, regions, subject.calls_to_check)
    return next((failure.what for failure in check.first_failures(regions, ranks)), None)


def _has_equal_shapes(region: Region) -> bool:
    layouts = (*(split.ranges for split in region.weights.values()), *region.norms.values())
    return all(len(set(map(total_length, by_rank))) <= 1 for by_rank in layouts)
