"""How much of a model each rank should hold, given its cores, its memory's bandwidth and its room."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardwise.distributed.placement import Placement
from shardwise.host import Node

_CORE_BANDWIDTH = 10e9  # bytes a second: about what one core can read
_NODE_BANDWIDTH = 160e9  # assumed for every node, unless the firmware states all of theirs
_ALIKE = 0.95  # a rank with this much of another's speed gets an equal share
_STEPS = 24  # coarse, so that a little more or less free memory gives the same layout


class RankResources(NamedTuple):
    """A rank's. The units are the same on every host, so that ranks of several can be compared."""

    cores: float  # a slower core counts as less than one
    bandwidth: float
    memory: float  # free on its own nodes; 0 if that is unknown


def resources_of(placements: Sequence[Placement], nodes: Mapping[int, Node]) -> list[RankResources]:
    """For the ranks of one host. Those on the same node divide its bandwidth and its memory as they do its cores."""
    by_rank: list[dict[int, float]] = [{} for _ in placements]
    in_all: dict[int, float] = {}
    for own, placement in zip(by_rank, placements, strict=True):
        for member, count in Counter(placement.members).items():
            own[member.node] = own.get(member.node, 0) + count * member.speed
            in_all[member.node] = in_all.get(member.node, 0) + count * member.speed
    used = {number: nodes.get(number, Node(0)) for number in in_all}
    are_stated = all(node.bandwidth for node in used.values())
    peaks = {number: (are_stated and node.bandwidth) or _NODE_BANDWIDTH for number, node in used.items()}
    return [
        RankResources(
            sum(own.values()),
            sum(cores * min(_CORE_BANDWIDTH, peaks[node] / in_all[node]) for node, cores in own.items()),
            sum(cores / in_all[node] * used[node].free for node, cores in own.items()),
        )
        for own in by_rank
    ]


def balanced_shares(ranks: Sequence[RankResources], replicas: int = 1, needed: float = 0) -> list[int] | None:
    """For the ranks of one replica, which takes `needed` bytes. None if they are to be equal.

    Prefill is fastest when shares follow the cores, and decoding when they follow the bandwidth. Each rank gets the
    lesser of its two parts, which makes the worse of the two slowdowns as small as it can be.
    """
    size = len(ranks) // replicas
    # The replicas are laid out alike, so the weakest of the like ranks counts.
    cores, bandwidth, memory = ([min(each[rank::size]) for rank in range(size)] for each in zip(*ranks, strict=True))
    speeds = list(map(min, _parts(cores), _parts(bandwidth)))
    parts = _parts([1] * size if min(speeds) >= _ALIKE * max(speeds) else speeds)
    if needed and all(memory):
        parts = _within(parts, [room / min(needed, sum(memory)) for room in memory])
    shares = coarse(parts)
    return shares if len(set(shares)) > 1 else None


def coarse(sizes: Sequence[float]) -> list[int]:
    return [max(1, round(_STEPS * each / max(sizes))) for each in sizes]


def _parts(sizes: Sequence[float]) -> list[float]:
    return [each / sum(sizes) for each in sizes]


def _within(parts: Sequence[float], limits: Sequence[float]) -> list[float]:
    """What a rank has no room for goes to the others, in proportion. The limits add up to at least one."""
    fitted, rest = list(parts), 1.0
    tightest_first = sorted(range(len(parts)), key=lambda rank: limits[rank] / parts[rank])
    for index, rank in enumerate(tightest_first):
        fitted[rank] = min(limits[rank], rest * parts[rank] / sum(parts[later] for later in tightest_first[index:]))
        rest -= fitted[rank]
    return fitted
