"""Finding the integers that a module counts its heads and widths by, so that each rank can have its own."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from shardwise.autoshard.probe.calls import Call
from shardwise.nn.wiring import ConfigView
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import copy_structure

HEADS, GROUPS, GROUP_SIZE = "heads", "groups", "heads in a group"
_MOST_TRIALS = 120
Counts = Mapping[str, int]  # these three, and the length of each split axis


class Formula(NamedTuple):
    of: str
    factor: int


Rules = dict[str, Formula]  # by attribute path


def values_by_rank(rules: Rules, by_rank: Sequence[Counts]) -> dict[str, tuple[int, ...]]:
    return {path: tuple(counts[rule.of] * rule.factor for counts in by_rank) for path, rule in rules.items()}


def integers_read(scope: nn.Module, call: Call) -> dict[str, int]:
    """The integer attributes of the modules, and of their configs, that the call reads."""
    read: dict[str, int] = {}

    def note(path: str, owner: Any, name: str) -> None:
        if type(value := getattr(owner, name, None)) is int and value > 0:
            read[join(path, name)] = value

    def watch(path: str, module: Any) -> None:
        integers = {name: value for name, value in vars(module).items() if type(value) is int and value > 0}
        properties = {name: property(partial(get, join(path, name), value), ignore) for name, value in integers.items()}
        module.__class__ = type(type(module).__name__, (type(module),), properties)
        if hasattr(vars(module).get("config"), "__dict__") and not isinstance(module.config, Mapping):
            module.config = ConfigView(module.config, partial(note, join(path, "config"), module.config))

    def get(path: str, value: int, _module: nn.Module) -> int:
        read[path] = value
        return value

    def ignore(_module: nn.Module, _value: object) -> None:
        """The probe's copy needs no state."""

    watched = copy_structure(scope)
    for path, module in watched.named_modules():
        watch(path, module)
    call.run(watched)
    return read


def find_rules(
    integers: Mapping[str, int], whole: Counts, by_rank: Sequence[Counts], head: int, works: Callable[[Rules], bool]
) -> Rules | None:
    choices = {path: _choices(value, whole, by_rank, head) for path, value in integers.items()}
    for rules in itertools.islice(_likeliest_first(choices), _MOST_TRIALS):
        if works(rules):
            # A change that the probe's short input doesn't need may be a window or a limit that long ones do.
            for path in list(rules):
                if works(fewer := {key: rule for key, rule in rules.items() if key != path}):
                    rules = fewer
            return rules
    return None


def _choices(value: int, whole: Counts, by_rank: Sequence[Counts], head: int) -> list[Formula | None]:
    """The likeliest first. None leaves the value as it is."""
    exact = [Formula(count, 1) for count in whole if whole[count] == value]
    multiples = [Formula(count, value // whole[count]) for count in (HEADS, GROUPS) if value % whole[count] == 0]
    distinct: dict[tuple[int, ...], Formula] = {}
    for formula in exact + multiples:
        distinct.setdefault(values_by_rank({"": formula}, by_rank)[""], formula)
    distinct.pop((value,) * len(by_rank), None)
    changes = list(distinct.values())
    is_likely = value != head and (exact or value > head)
    return [*changes[:1], None, *changes[1:]] if is_likely else [None, *changes]


def _likeliest_first(choices: dict[str, list[Formula | None]]) -> Iterator[Rules]:
    likeliest = {path: options[0] for path, options in choices.items()}
    open_paths = [path for path, options in choices.items() if len(options) > 1]
    for departures in range(len(open_paths) + 1):
        for paths in itertools.combinations(open_paths, departures):
            for others in itertools.product(*(choices[path][1:] for path in paths)):
                chosen = likeliest | dict(zip(paths, others, strict=True))
                yield {path: formula for path, formula in chosen.items() if formula}
