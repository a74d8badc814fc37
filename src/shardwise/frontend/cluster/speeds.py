"""Measuring a cluster's CPU hosts and the links between them, before anything else keeps them busy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from shardwise.backends.cpu.host_speed import Measured, measure
from shardwise.checkpoint.result_cache import kept
from shardwise.config import Options
from shardwise.distributed.host_agent import AgentClient
from shardwise.distributed.link_speed import Link, measure_link, open_echo
from shardwise.distributed.placement import Placement, place_ranks
from shardwise.planning.devices import AvailableDevices, Speed

_ALIKE = 0.75  # a host with this much of another's bandwidth may differ only by noise
_UNCHANGED = 0.88  # likewise, of its own figure at an earlier start
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 5
_REMEMBERED = 8  # for the same hosts, which may be busy at one start and idle at the next


def with_speeds(available: AvailableDevices, nodes: Sequence[AgentClient], options: Options) -> AvailableDevices:
    """Unless the figures would decide nothing."""
    devices, machines = available.choices[0], available.machines
    spans_hosts = available.splits_a_stage(len(devices) // options.dp)  # a replica does
    if options.shares or not spans_hosts or set(devices) != {"cpu"} or not all(m.instruction_set for m in machines):
        return available
    placements = [place_ranks(m.cores, m.cpu_quota, [1] * len(m.ranks), options.threads) for m in machines]
    measured = _over_rounds(nodes, placements)
    totals = _totals(measured, placements)
    parts = steady(repr([(m.name, own) for m, own in zip(machines, placements, strict=True)]), relative(totals))
    speeds = map(_speed, measured, placements, (part * max(totals) for part in parts))
    machines = [machine._replace(speed=speed) for machine, speed in zip(machines, speeds, strict=True)]
    return replace(available, machines=machines, network=_slowest_link(nodes))


def relative(bandwidths: Sequence[float]) -> list[float]:
    """To the fastest. Those that are alike get the same figure."""
    levels: dict[float, float] = {}
    level = fastest = max(bandwidths)
    for each in sorted(bandwidths, reverse=True):
        levels[each] = level = level if each >= _ALIKE * level else each
    return [levels[each] / fastest for each in bandwidths]


def steady(key: str, parts: list[float]) -> list[float]:
    """Those of an earlier start, if they are alike. Other shares would make each host fetch and pack other weights."""
    for slot in range(_REMEMBERED) if min(parts) < 1 else ():
        earlier: list[float] = kept(f"speeds {slot} {key}", lambda: parts)
        if all(min(pair) >= _UNCHANGED * max(pair) for pair in zip(earlier, parts, strict=True)):
            return earlier
    return parts


def _over_rounds(nodes: Sequence[AgentClient], placements: Sequence[list[Placement]]) -> list[Measured]:
    """Noise mostly slows a host, so each one's best tells whether they are equal. If not, their medians count."""
    rounds: list[list[Measured]] = []
    while len(rounds) < _MOST_ROUNDS:
        answers = [node.start(measure, own) for node, own in zip(nodes, placements, strict=True)]
        rounds.append([answer.result() for answer in answers])
        if len(rounds) >= _LEAST_ROUNDS and min(relative(_totals(best := _combined(rounds, max), placements))) == 1:
            return best
    return _combined(rounds, median)


def _combined(rounds: Sequence[list[Measured]], pick: Callable[[Sequence[float]], float]) -> list[Measured]:
    return [Measured(*map(pick, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]


def _totals(measured: Sequence[Measured], placements: Sequence[list[Placement]]) -> list[float]:
    return [each.bandwidth * len(own) for each, own in zip(measured, placements, strict=True)]


def _speed(measured: Measured, placements: list[Placement], total: float) -> Speed:
    alone = measured.core * min(len(each.members) for each in placements)
    return Speed(min(max(alone, total / len(placements)), total), total, measured.flops)


def _slowest_link(nodes: Sequence[AgentClient]) -> Link:
    """An all-reduce waits for it."""
    links = []
    for pairs in _rounds_of_pairs(len(nodes)):
        echoes = {sender: nodes[other].start(open_echo, nodes[other].address) for sender, other in pairs}
        answers = [nodes[sender].start(measure_link, echo.result()) for sender, echo in echoes.items()]
        links += [answer.result() for answer in answers]
    return Link(min(each.bandwidth for each in links), max(each.latency for each in links))


def _rounds_of_pairs(count: int) -> Iterator[list[tuple[int, int]]]:
    """Every pair once, and no host twice in a round."""
    for mask in range(1, 1 << (count - 1).bit_length()):
        yield [(host, host ^ mask) for host in range(count) if host < host ^ mask < count]
