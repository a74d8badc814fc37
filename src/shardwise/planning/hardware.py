"""A cluster that is only described: its hosts, devices and links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.backends.registry import platform_of
from shardwise.config import MAX_RANKS
from shardwise.distributed.link_speed import Link
from shardwise.errors import InvalidArgument
from shardwise.planning.devices import AvailableDevices, Machine, Speed, memories_of
from shardwise.sharding.grid import Grid
from shardwise.sharding.ranges import Dealer, consecutive

_WORTH_HOSTS = 1.25  # times the CPUs that the ranks would have on fewer hosts


@dataclass(frozen=True)
class Hardware:
    """A device runs one rank. On CPUs it is that rank's cores, and a host's devices pool their memory."""

    kind: str  # "cpu" or "cuda"
    hosts: int
    devices_per_host: int
    device_memory: float
    memory_bandwidth: float  # of a device
    flops: float
    link: Link  # of a device, within its host
    network: Link  # of a host
    host_bandwidth: float = math.inf  # of a host's devices together

    def __post_init__(self) -> None:
        if self.devices > MAX_RANKS:
            raise InvalidArgument(
                f"The cluster has {self.devices:,} devices, and a model runs on at most {MAX_RANKS}. Describe a part."
            )

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host

    def available_for(self, grid: Grid, uses_every_host: bool = False) -> AvailableDevices:
        """With the ranks on the hosts as Ray would place them, or else as under torchrun."""
        nodes = [Resources(self.devices_per_host, self.devices_per_host)] * self.hosts
        if not (counts := [count for count, _ in bundles_for(nodes, grid, threads=1, gpus=True)]):
            raise InvalidArgument(f"{grid} needs {grid.ranks} devices, and the cluster has {self.devices}.")
        if uses_every_host:
            counts = [len(run) for run in Dealer([1] * self.hosts).deal(grid.ranks) if run]
        overheads = platform_of(self.kind).overheads
        assert overheads, "the flags take only devices that have an estimate"
        reached = overheads.bandwidth_share
        speed = Speed(
            self.memory_bandwidth * reached, self.host_bandwidth * reached, self.flops * overheads.arithmetic_share
        )
        machines = [Machine(str(index), ranks, [], None, "", speed) for index, ranks in enumerate(consecutive(counts))]
        if self.kind == "cpu":
            devices, free = ["cpu"] * grid.ranks, (int(self.device_memory * self.devices_per_host), "a host")
        else:
            devices = [f"cuda:{index}" for count in counts for index in range(count)]
            free = int(self.device_memory), "a GPU"
        free_memory = dict.fromkeys(memories_of(devices, machines), free)
        return AvailableDevices([devices], free_memory, [], machines, network=self.network, link=self.link)


class Resources(NamedTuple):
    cpus: int
    gpus: int


def bundles_for(nodes: Sequence[Resources], grid: Grid, threads: int | None, gpus: bool) -> list[tuple[int, Resources]]:
    """For each host, how many ranks and what they take. Empty if nothing fits.

    On CPUs, each rank gets a whole host if there are enough, since each host adds its memory's bandwidth.
    """
    packed = _packed(nodes, grid, threads, gpus)
    largest = sorted((node.cpus for node in nodes if node.cpus), reverse=True)[: grid.ranks]
    if threads or gpus or len(largest) < grid.ranks or sum(largest) < _WORTH_HOSTS * sum(r.cpus for _, r in packed):
        return packed
    return [(1, Resources(cpus, 0)) for cpus in largest]


def _packed(nodes: Sequence[Resources], grid: Grid, threads: int | None, gpus: bool) -> list[tuple[int, Resources]]:
    """A stage spans hosts only if it must."""
    most_cpus = max((node.cpus for node in nodes), default=0)
    for unit in (grid.tp, 1):
        for each in [threads or 1] if threads or gpus else range(most_cpus, 0, -1):
            room = [min(node.cpus // each, node.gpus if gpus else node.cpus) // unit * unit for node in nodes]
            if sum(room) >= grid.ranks:
                runs = consecutive(sorted(room, reverse=True))
                counts = filter(None, (len(range(grid.ranks)[run.start : run.stop]) for run in runs))
                return [(count, Resources(count * each, count * gpus)) for count in counts]
    return []
