"""A cluster that is only described: its hosts, devices and links."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwise.errors import InvalidArgument
from shardwise.sharding.grid import Grid
from shardwise.sharding.ranges import Dealer, consecutive
from shardwise.startup.cluster.on_ray import Resources, bundles_for
from shardwise.startup.devices import Machine, Site, memories_of
from shardwise.startup.options import MAX_RANKS


class Link(NamedTuple):
    bandwidth: float  # bytes a second, in one direction
    latency: float  # seconds for a small message, one way


@dataclass(frozen=True)
class Hardware:
    """A device runs one rank. On CPUs it is that rank's cores, and a host's devices pool their memory."""

    kind: str  # "cpu" or "cuda"
    hosts: int
    devices_per_host: int
    device_memory: float
    memory_bandwidth: float
    flops: float
    link: Link  # of a device, within its host
    network: Link  # of a host

    def __post_init__(self) -> None:
        if self.devices > MAX_RANKS:
            raise InvalidArgument(
                f"The cluster has {self.devices:,} devices, and a model runs on at most {MAX_RANKS}. Describe a part."
            )

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host

    def site_for(self, grid: Grid, uses_every_host: bool = False) -> Site:
        """With the ranks on the hosts as Ray would place them, or else as under torchrun."""
        nodes = [Resources(self.devices_per_host, self.devices_per_host)] * self.hosts
        if not (counts := [count for count, _ in bundles_for(nodes, grid, threads=1, gpus=True)]):
            raise InvalidArgument(f"{grid} needs {grid.ranks} devices, and the cluster has {self.devices}.")
        if uses_every_host:
            counts = [len(run) for run in Dealer([1] * self.hosts).deal(grid.ranks) if run]
        machines = [Machine(str(index), ranks, [], None) for index, ranks in enumerate(consecutive(counts))]
        if self.kind == "cpu":
            devices, free = ["cpu"] * grid.ranks, (int(self.device_memory * self.devices_per_host), "a host")
        else:
            devices = [f"cuda:{index}" for count in counts for index in range(count)]
            free = int(self.device_memory), "a GPU"
        return Site([devices], dict.fromkeys(memories_of(devices, machines), free), [], machines)
