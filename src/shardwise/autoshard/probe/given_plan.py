"""Checking a plan that the user gave: against the model, against how its matrices connect, and numerically."""

import operator
from dataclasses import replace

import torch

from shardwise.autoshard.probe.candidates import why_no_column
from shardwise.autoshard.probe.check import Check
from shardwise.autoshard.probe.multihead_attention import splittable_attentions
from shardwise.autoshard.probe.subject import Subject
from shardwise.autoshard.probe.trace import Trace
from shardwise.errors import InvalidArgument, explained
from shardwise.global_tensor.slicing import count_holders
from shardwise.nn.wiring import attention_of
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import Region, Split, Weight


def checked(plan: ModulePlan, subject: Subject) -> ModulePlan:
    """The plan, with this model's sizes."""
    seen: set[str] = set()
    modules = dict(subject.model.named_modules())
    attentions = splittable_attentions(subject.model, subject.trace, subject.weights)
    for name, region in plan.regions.items():
        if twice := seen.intersection(region.weights):
            raise InvalidArgument(f"The plan has {min(twice)} in two regions.")
        seen.update(region.weights)
        _check_names(region, plan, subject)
        for key, split in region.weights.items():
            if attention_of(modules, region) not in attentions:  # whose products no trace shows
                _check_style(key, split, region, subject.trace)
            _check_coverage(key, split, subject.weights[key])
        if not region.styled("row", "embedding", "gathered"):
            raise InvalidArgument(f"The plan's region {name} has no row, so nothing adds up the ranks' parts.")
    _check_ties(plan, subject.weights)
    check = Check(subject.model, subject.weights, plan.regions, subject.calls_to_check, records=True)
    for failure in check.first_failures(plan.regions, plan.tp):
        place = f" in its region {failure.region}" if failure.region else ""
        raise InvalidArgument(
            f"The plan is wrong{place}: {failure.what}. Each rank needs the same heads or channels of every "
            "weight of a region, and attributes that count them."
        )
    return replace(plan, weights=subject.weights, checked=frozenset(check.operations))


def _check_names(region: Region, plan: ModulePlan, subject: Subject) -> None:
    model = type(subject.model).__name__
    for name in region.weights:
        if name not in subject.weights or subject.weights[name].shape != plan.weights[name].shape:
            raise InvalidArgument(
                f"The plan is for another model: {model} has no {name} of the shape {list(plan.weights[name].shape)}."
            )
    for path in region.norms.keys() - dict(subject.model.named_modules()).keys():
        raise InvalidArgument(f"The plan has {path} among its norms, but that is no module of {model}.")
    for path in region.attributes:
        with explained(f"The plan names {path}, which {model} lacks", InvalidArgument):
            operator.attrgetter(path)(subject.model)


def _check_style(name: str, split: Split, region: Region, trace: Trace) -> None:
    if split.style not in ("row", "column"):
        return
    usage = trace.usage.get(name)
    if usage is None or len(usage.axes) != 1:
        raise InvalidArgument(f"The plan makes {name} a {split.style}, but no input used it as a plain matrix.")
    [(inputs, outputs)] = usage.axes
    if split.style == "row" and not usage.feeders & region.styled("column").keys():
        advice = " Its output feeds a row, so it is a column." if usage.consumers & region.styled("row").keys() else ""
        raise InvalidArgument(
            f"The plan makes {name} row-parallel, which needs an input that is split. But no column of its region "
            f"feeds it, so every rank has its whole input.{advice}"
        )
    if split.style == "column" and (
        usage.decides or usage.is_returned or usage.consumers - region.styled("row").keys()
    ):
        raise InvalidArgument(
            f"The plan makes {name} column-parallel, so its output may only feed a row of its region. "
            f"But {why_no_column(trace, name)}."
        )
    if split.axis != (axis := inputs if split.style == "row" else outputs):
        raise InvalidArgument(f"The plan splits the {split.style} {name} on axis {split.axis}, and not on {axis}.")


def _check_coverage(name: str, split: Split, weight: Weight) -> None:
    if split.style in ("row", "embedding", "gathered"):
        holders = count_holders(list(dict.fromkeys(split.ranges)), weight.shape[split.axis])
        if (wrong := torch.nonzero(holders != 1)).numel():
            index = int(wrong[0])
            raise InvalidArgument(f"The plan gives index {index} of {name} to {int(holders[index])} ranks, not to one.")


def _check_ties(plan: ModulePlan, weights: dict[str, Weight]) -> None:
    def held(name: str) -> object:
        split = plan.splits.get(name)
        return split and (split.axis, split.ranges)

    for name, weight in weights.items():
        if weight.tied_to and held(name) != held(weight.tied_to):
            raise InvalidArgument(f"{name} is tied to {weight.tied_to}, so the plan must split both alike.")
