"""What a trace suggests splitting: a row matrix with the columns that feed it alone, and vocabularies."""

from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from torch import nn

from shardwise.autoshard.probe.trace import Trace
from shardwise.sharding.regions import Split, Style, Weight, owner_of, pattern_of

_LEAST_VOCABULARY = 64


@dataclass(frozen=True)
class Candidate:
    row: str
    columns: tuple[str, ...]
    scope: str  # the smallest module that runs them all

    @cached_property
    def matrices(self) -> tuple[str, ...]:
        return (*self.columns, self.row)

    def relative(self, name: str) -> str:
        return name.removeprefix(self.scope).lstrip(".")


def find_candidates(trace: Trace, weights: dict[str, Weight]) -> list[Candidate]:
    """Best first. A matrix may be in two of them, as a column in one and the row in the other."""
    plain = [name for name in trace.usage if not why_not_plain(trace, name)]
    columns: dict[str, list[str]] = {name: [] for name in plain}
    for name in plain:
        usage = trace.usage[name]
        if len(usage.consumers) == 1 and not usage.is_returned and not usage.decides:
            [row] = usage.consumers
            if row != name and row in columns:
                columns[row].append(name)
    found = [Candidate(row, tuple(own), _scope(trace, [row, *own])) for row, own in columns.items() if own]

    def priority(candidate: Candidate) -> tuple[bool, int]:
        # A matrix with several other feeders most likely reads the residual stream.
        others = len(trace.usage[candidate.row].feeders) - len(candidate.columns)
        return others > 1, -sum(weights[name].bytes for name in candidate.matrices)

    return sorted(found, key=priority)


def why_not_plain(trace: Trace, name: str) -> str | None:
    """Why a matrix can be neither a column nor a row."""
    if name not in trace.usage:
        return "the probe never ran it"
    usage = trace.usage[name]
    if usage.is_irregular or len(usage.axes) > 1:
        return "it is not used as a plain product inside its own module's forward"
    if any("lookup" in kinds for kinds in usage.kinds.values()):
        return "it is a small table, or the inputs' ids don't index it"
    return "several modules share it" if len(trace.owners[name]) > 1 else None


def why_no_column(trace: Trace, name: str) -> str:
    usage = trace.usage[name]
    if usage.decides:
        return "its output decides an index or a branch, as a router's does, or leaves torch"
    if usage.is_returned:
        return "its output reaches the model's output, and no matrix feeds it alone"
    fed = sorted({pattern_of(owner_of(each)) for each in usage.consumers})
    return f"its output feeds {' and '.join(fed[:2]) or 'no matrix'}{' and more' * (len(fed) > 2)}"


def vocabulary_styles(trace: Trace, model: nn.Module, weights: dict[str, Weight], name: str) -> dict[str, Split]:
    """For an embedding table or an output head: its style under each of its names, with its bias. No ranges yet."""
    usage, shape = trace.usage[name], weights[name].shape
    is_head = usage.is_returned and not usage.consumers and not weights[name].counted
    if usage.is_irregular or not (usage.looked_up_by_ids or is_head) or usage.axes - {(1, 0)}:
        return {}
    if len(shape) != 2 or shape[0] < _LEAST_VOCABULARY:
        return {}
    styles: dict[str, Style] = {}
    for alias in (each for each, weight in weights.items() if name in (each, weight.tied_to)):
        module = model.get_submodule(owner_of(alias))
        unrun = {"lookup"} if isinstance(module, nn.Embedding) else {"product"}
        kinds = usage.kinds.get(owner_of(alias), unrun)
        if kinds == {"lookup"} and len(list(module.parameters())) == 1:
            styles[alias] = "embedding"
        elif kinds == {"product"} and isinstance(module, nn.Linear):
            styles[alias] = "gathered"
            if (bias := alias.removesuffix("weight") + "bias") in weights:
                first = weights[bias].tied_to or bias
                styles |= {each: "sliced" for each, weight in weights.items() if first in (each, weight.tied_to)}
        else:
            return {}
    return {alias: Split(style) for alias, style in styles.items()}


def _scope(trace: Trace, matrices: list[str]) -> str:
    levels = zip(*(owner_of(name).split(".") for name in matrices), strict=False)
    scope = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    while scope and scope not in trace.inputs:  # such as a ModuleList
        scope = owner_of(scope)
    return scope
