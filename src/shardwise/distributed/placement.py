"""Which cores each rank runs on, and with how many threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from shardwise.host import Core
from shardwise.sharding.ranges import Dealer


@dataclass(frozen=True)
class Placement:
    cpus: tuple[int, ...]
    threads: int
    crowded: bool  # more threads than cores, so a wait must give its core away at once


def place_ranks(
    cores: Sequence[Core], quota: float | None, shares: Sequence[float], threads: int | None
) -> list[Placement]:
    """Divides all the cores among the ranks, even under a quota: the system then picks idle ones."""
    ranks = len(shares)
    usable = len(cores) if quota is None else max(1, min(len(cores), int(quota)))
    if ranks > len(cores):
        # Which ranks should share a core changes from moment to moment, so that is left to the system.
        everywhere = tuple(cpu for core in cores for cpu in core.cpus)
        return [Placement(everywhere, threads or 1, crowded=True)] * ranks
    owned = _divide_cores(cores, shares if threads is None else [1] * ranks)
    if threads is None:
        counts = [len(run) for run in _deal_at_least_one(max(usable, ranks), [len(each) for each in owned])]
    else:
        counts = [threads] * ranks
    cpus = [tuple(cpu for core in each for cpu in core.cpus) for each in owned]
    crowded = sum(counts) > (quota or sum(counts)) or any(n > len(own) for n, own in zip(counts, cpus, strict=True))
    return [Placement(own, count, crowded) for own, count in zip(cpus, counts, strict=True)]


def _divide_cores(cores: Sequence[Core], shares: Sequence[float]) -> list[Sequence[Core]]:
    """With at least as many ranks as NUMA nodes, no rank spans two."""
    nodes = [list(group) for _, group in groupby(cores, key=lambda core: core.node)]
    if len(shares) < len(nodes):
        nodes = [list(cores)]
    owned: list[Sequence[Core]] = []
    for node, ranks in zip(nodes, _deal_at_least_one(len(shares), [len(n) for n in nodes]), strict=True):
        runs = _deal_at_least_one(len(node), shares[ranks.start : ranks.stop])
        owned += [node[run.start : run.stop] or node for run in runs]
    return owned


def _deal_at_least_one(count: int, shares: Sequence[float]) -> list[range]:
    runs = Dealer(shares).deal(count)
    if all(runs) or count < len(shares):
        return runs
    extras = Dealer(shares).deal(count - len(shares))
    return [range(run.start + index, run.stop + index + 1) for index, run in enumerate(extras)]
