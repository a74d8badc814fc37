"""Finding a plan: trace, work out each kind of region once, then check the whole and give up what fails."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from shardwise.autoshard.probe.calls import Call, Stop, cloned, headline
from shardwise.autoshard.probe.candidates import (
    Candidate,
    find_candidates,
    vocabulary_styles,
    why_no_column,
    why_not_plain,
)
from shardwise.autoshard.probe.check import Check
from shardwise.autoshard.probe.multihead_attention import attention_region, splittable_attentions
from shardwise.autoshard.probe.needs import Unsplittable
from shardwise.autoshard.probe.recipe import Recipe
from shardwise.autoshard.probe.subject import Subject
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import Dealer
from shardwise.sharding.regions import Region, join, owner_of, pattern_of
from shardwise.tensors.module_tree import copy_structure

Regions = dict[str, Region]


@dataclass(eq=False)
class _Kind:
    """Regions that stand or fall together."""

    alternatives: Iterator[Regions]
    matrices: list[str]
    regions: Regions = field(default_factory=dict)


class PlanSearch:
    def __init__(self, subject: Subject, shares: Sequence[float]) -> None:
        self._subject, self._trace, self._weights, self._shares = subject, subject.trace, subject.weights, shares
        self._kinds: list[_Kind] = []
        self._claimed: set[str] = set()  # matrices, and the modules of rows
        self._reasons: dict[str, str] = {}

    def run(self) -> ModulePlan:
        self._add_layers()
        self._add_attentions()
        self._add_vocabularies()
        operations: frozenset[Any] = frozenset()
        while regions := {name: region for kind in self._kinds for name, region in kind.regions.items()}:
            check = Check(self._subject.model, self._weights, regions, self._subject.calls_to_check, records=True)
            if not (failures := check.first_failures(regions, len(self._shares))):
                operations = frozenset(check.operations)
                break
            standing = [kind for kind in self._kinds if kind.regions]
            blamed = {
                next((kind for kind in standing if failure.region in kind.regions), standing[-1]): failure
                for failure in reversed(failures)
            }
            for kind, failure in blamed.items():
                self._fall_back(kind, f"its region failed the check: {failure.what}")
        split = {name for region in regions.values() for name in region.weights}
        reasons = {name: self._reason(name) for name in self._subject.matrices if name not in split}
        model = type(self._subject.model).__name__
        return ModulePlan(model, len(self._shares), self._weights, regions, reasons, operations)

    def _reason(self, name: str) -> str:
        return self._reasons.get(name) or why_not_plain(self._trace, name) or why_no_column(self._trace, name)

    def _fall_back(self, kind: _Kind, reason: str) -> None:
        failed = kind.regions
        try:
            kind.regions = next((each for each in kind.alternatives if each != failed), {})
        except Exception as error:  # the module's own code, under conditions that it was not written for
            kind.regions, reason = {}, _as_reason(error)
        if not kind.regions:
            self._reasons |= dict.fromkeys(kind.matrices, reason)

    def _add_layers(self) -> None:
        alike: dict[object, list[Candidate]] = defaultdict(list)
        for each in find_candidates(self._trace, self._weights):
            shapes = tuple((each.relative(name), self._weights[name].shape) for name in each.matrices)
            alike[type(self._subject.model.get_submodule(each.scope)), shapes].append(each)
        calls = self._first_calls({candidates[0].scope for candidates in alike.values()} - {""})
        for first, *others in alike.values():
            free = [each for each in (first, *others) if self._claimed.isdisjoint([*each.matrices, owner_of(each.row)])]
            if not free:
                continue
            matrices = [name for each in free for name in each.matrices]
            try:
                scope = self._subject.model.get_submodule(first.scope)
                call = calls[first.scope] if first.scope else self._trace.usage[first.row].first_call
                recipe = Recipe(scope, call, first, self._trace, self._shares)
            except Exception as error:
                self._reasons = dict.fromkeys(matrices, _as_reason(error)) | self._reasons
                continue
            kind = _Kind(self._alternatives(recipe, free), matrices)
            self._fall_back(kind, "no way of splitting its region gave the unsplit result")
            if kind.regions:
                self._kinds.append(kind)
                self._claimed.update(matrices, (owner_of(each.row) for each in free))
                self._reasons |= dict.fromkeys(matrices, "every rank needs all of it")

    def _alternatives(self, recipe: Recipe, candidates: list[Candidate]) -> Iterator[Regions]:
        for way in recipe.ways():
            dealer = Dealer(self._shares)
            yield {
                owner_of(each.row): recipe.region(
                    way, recipe.deal(dealer if way.rotates else Dealer(self._shares)), each.scope, self._weights
                )
                for each in candidates
            }

    def _add_attentions(self) -> None:
        alike: dict[str, Regions] = defaultdict(dict)
        dealer = Dealer(self._shares)
        for path, module in splittable_attentions(self._subject.model, self._trace, self._weights).items():
            if self._is_free((region := attention_region(path, module, dealer)).weights):
                alike[pattern_of(path)][join(path, "out_proj")] = region
        for regions in alike.values():
            self._kinds.append(_Kind(iter(()), [name for each in regions.values() for name in each.weights], regions))

    def _is_free(self, names: Collection[str]) -> bool:
        regions = (region for kind in self._kinds for region in kind.regions.values())
        return all(region.weights.keys().isdisjoint(names) for region in regions)

    def _add_vocabularies(self) -> None:
        for name in list(self._trace.usage):
            splits = vocabulary_styles(self._trace, self._subject.model, self._weights, name)
            if splits and self._is_free(splits):
                ranges = tuple((run,) for run in Dealer(self._shares).deal(self._weights[name].shape[0]))
                region = Region({alias: replace(split, ranges=ranges) for alias, split in splits.items()})
                self._kinds.append(_Kind(iter(()), [name], {owner_of(name) or name: region}))

    def _first_calls(self, scopes: set[str]) -> dict[str, Call]:
        calls: dict[str, Call] = {}

        def keep(scope: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
            if scope not in calls:
                calls[scope] = Call(*cloned((kwargs, args)))
            if len(calls) == len(scopes):
                raise Stop

        model = copy_structure(self._subject.model)
        for scope in scopes:
            model.get_submodule(scope).register_forward_pre_hook(partial(keep, scope), with_kwargs=True)
        for call in self._subject.calls_to_trace:
            if len(calls) < len(scopes):
                call.run(model)
        return calls


def _as_reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsplittable) else f"probing its region raised {headline(error)}"
