"""Which cores each rank runs on, and with how many threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from shardwise.host import Core
from shardwise.sharding.ranges import Dealer


@dataclass(frozen=True)
class Placement:
    cores: tuple[Core, ...]
    threads: int
    crowded: bool  # more threads than cores, so a wait must give its core away at once

    @property
    def cpus(self) -> tuple[int, ...]:
        return _cpus_of(self.cores)

    @property
    def members(self) -> list[Core]:
        """For each thread, in order of node: the CPUs of all the cores that suit it equally, and its speed there."""
        nodes = [list(cores) for _, cores in groupby(self.cores, key=lambda core: core.node)]
        # Every core gets one thread before any gets two.
        firsts = min(self.threads, len(self.cores))
        counts = _fill(firsts, [len(cores) for cores in nodes])
        seconds = _fill(self.threads - firsts, [len(_cpus_of(cores)) - len(cores) for cores in nodes])
        return [member for each in zip(nodes, counts, seconds, strict=True) for member in _members_on(*each)]

    @property
    def pins_threads(self) -> bool:
        """Whether it matters where each thread runs. Otherwise the system may move them among the rank's cores."""
        return not self.crowded and len({(core.node, core.speed) for core in self.cores}) > 1


def place_ranks(
    cores: Sequence[Core], quota: float | None, shares: Sequence[float], threads: int | None
) -> list[Placement]:
    """Divides all the cores among the ranks, even under a quota: the system then picks idle ones."""
    ranks = len(shares)
    usable = len(cores) if quota is None else max(1, min(len(cores), int(quota)))
    if ranks > len(cores):
        # Which ranks should share a core changes from moment to moment, so that is left to the system.
        return [Placement(tuple(cores), threads or 1, crowded=True)] * ranks
    owned = _divide_cores(cores, shares if threads is None else [1] * ranks)
    if threads is None:
        counts = [len(run) for run in _deal_at_least_one(max(usable, ranks), [len(each) for each in owned])]
    else:
        counts = [threads] * ranks
    cpus = list(map(_cpus_of, owned))
    crowded = sum(counts) > (quota or sum(counts)) or any(n > len(own) for n, own in zip(counts, cpus, strict=True))
    return [Placement(tuple(own), count, crowded) for own, count in zip(owned, counts, strict=True)]


def _cpus_of(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(cpu for core in cores for cpu in core.cpus)


def _fill(threads: int, room: Sequence[int]) -> list[int]:
    return [len(run) for run in Dealer(room if any(room) else [1] * len(room)).deal(threads)]


def _members_on(node: Sequence[Core], firsts: int, seconds: int) -> list[Core]:
    """`firsts` threads have the fastest cores, and `seconds` more run beside them."""
    kinds = [list(cores) for _, cores in groupby(node, key=lambda core: core.speed)]
    beside = _fill(seconds, [len(_cpus_of(cores)) - len(cores) for cores in kinds])
    members: list[Core] = []
    for cores, extra in zip(kinds, beside, strict=True):
        if busy := min(firsts, len(cores)):
            members += [Core(node[0].node, _cpus_of(cores), cores[0].speed * busy / (busy + extra))] * (busy + extra)
        firsts -= busy
    return members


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
