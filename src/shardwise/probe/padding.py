"""Checking a plan as XLA devices run it: padded to equal shapes, and wired the same on every rank."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from shardwise.nn.alike import layouts_of, padded, places_of, wire_alike
from shardwise.nn.wiring import Reduce
from shardwise.probe.check import Check
from shardwise.probe.subject import Subject
from shardwise.sharding.plan import Plan
from shardwise.sharding.ranges import total_length
from shardwise.sharding.regions import Region


class _AlikeCheck(Check):
    def _wire(self, modules: Mapping[str, nn.Module], region: Region, rank: int, reduce: Reduce) -> None:
        places = {site: places_of(layout, rank) for site, layout in layouts_of(region, self._weights).items()}
        wire_alike(modules, region, places, reduce)


def padded_plan(plan: Plan) -> Plan:
    return replace(plan, _regions={name: padded(region) for name, region in plan._regions.items()})


def paddable(plan: Plan, subject: Subject) -> Plan:
    """Without the regions that cannot be padded, and with the reason for each."""
    regions, reasons = padded_plan(plan)._regions, dict(plan._reasons)
    while failures := _failures(regions, subject, plan.tp):
        for name, what in failures.items():
            matrices = (each for each in regions.pop(name).weights if each in subject.matrices)
            reasons |= dict.fromkeys(matrices, f"XLA devices need equal shapes, and with its region padded, {what}")
    return replace(plan, _regions={name: plan._regions[name] for name in regions}, _reasons=reasons)


def _failures(regions: Mapping[str, Region], subject: Subject, ranks: int) -> dict[str, str]:
    if unequal := [name for name, region in regions.items() if not _has_equal_shapes(region)]:
        return dict.fromkeys(unequal, "the ranks' parts still differ")
    if not regions:
        return {}
    found = _AlikeCheck(subject.model, subject.weights, regions, subject.calls_to_check).first_failures(regions, ranks)
    return {failure.region or list(regions)[-1]: failure.what for failure in reversed(found)}


def _has_equal_shapes(region: Region) -> bool:
    layouts = (*(split.ranges for split in region.weights.values()), *region.norms.values())
    return all(len(set(map(total_length, by_rank))) <= 1 for by_rank in layouts)
