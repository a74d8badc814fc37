"""Which devices and backend the options come to, and how much memory each device has free."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from shardwise.backends.cuda.discovery import Gpu
from shardwise.backends.platform import FreeMemory, Platform, listed
from shardwise.backends.registry import FALLBACK, PLATFORMS, platform_of
from shardwise.config import Options
from shardwise.distributed.collectives.routes import Route
from shardwise.distributed.link_speed import Link
from shardwise.distributed.placement import Placement, place_ranks
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.host import Core, Host, Node
from shardwise.logger import warn
from shardwise.planning.shares import RankResources, balanced_shares, coarse, resources_of

_ALIKE = 0.85  # a GPU with this much of another's free memory gets an equal share
_SHARED_MEMORY = Link(10e9, 1e-6)


class Speed(NamedTuple):
    """Of a host. A device is what runs one rank: a GPU, or some cores."""

    device: float  # bytes a second that one reads while the others rest
    host: float  # that they read together
    flops: float  # that a device's kernels reach

    def bandwidth(self, busy: float) -> float:
        """Of each device, while this many are reading."""
        return min(self.device, self.host / busy)


class Machine(NamedTuple):
    """A host, and the ranks that it runs."""

    name: str
    ranks: range
    cores: list[Core]
    cpu_quota: float | None
    instruction_set: str = ""
    speed: Speed | None = None  # measured or described


class Topology(NamedTuple):
    """Of this host, where it runs all the ranks."""

    cores: list[Core]
    cpu_quota: float | None
    nodes: dict[int, Node]

    @staticmethod
    def of(host: Host) -> "Topology":
        return Topology(host.cores(), host.cpu_quota(), host.nodes())

    def place(self, ranks: int, options: Options) -> list[Placement]:
        shares = [*options.shares_of(ranks // options.dp)] * options.dp
        return place_ranks(self.cores, self.cpu_quota, shares, options.threads)

    def shares(self, ranks: int, options: Options, needed: float = 0) -> Sequence[float] | None:
        """The user's, or else those that suit ranks on its cores. `needed` are one replica's bytes."""
        if options.shares or ranks == options.dp:
            return options.shares
        resources = resources_of(self.place(ranks, options), self.nodes)
        return balanced_shares(resources, options.dp, needed / options.memory_fraction)


def memory_on(host: int, device: str) -> str:
    """A key in a cluster's FreeMemory."""
    return f"{device}/{host}"


def memories_of(devices: Sequence[str], machines: Sequence[Machine]) -> list[str]:
    """For each rank, its key in FreeMemory."""
    if not machines:
        return list(devices)
    return [memory_on(index, devices[rank]) for index, machine in enumerate(machines) for rank in machine.ranks]


@dataclass(frozen=True)
class AvailableDevices:
    """Where a model may run. Make it before any rank starts and claims memory."""

    choices: list[list[str]]  # one device for each rank, fewest ranks first; the first that holds the model is used
    free_memory: FreeMemory
    gpus: list[Gpu] = field(default_factory=list)  # of the choices
    machines: Sequence[Machine] = ()  # of a cluster
    topology: Topology | None = None  # unless it is a cluster
    network: Link | None = None  # between the machines, where their speeds are known
    link: Link = _SHARED_MEMORY  # between the devices of a machine
    _runnable: dict[str, str] = field(default_factory=dict, init=False)

    @staticmethod
    def find(options: Options, host: Host) -> "AvailableDevices":
        if options.devices == "auto":
            found = next(filter(None, (each.find_default_devices(options, host) for each in PLATFORMS.values())))
        else:
            found = options.device_platform.find_devices(options, host)
        choose_route(options, found.choices[-1])  # refuses early
        return AvailableDevices(found.choices, found.free_memory, list(found.gpus), topology=Topology.of(host))

    @property
    def platform(self) -> Platform:
        """That of the devices. Another runs on them if it has an obstacle, or if `backend` says so."""
        return platform_of(self.choices[-1] if self.choices else [gpu.device for gpu in self.gpus])

    def options_on(self, devices: list[str], options: Options, needed: float = 0) -> Options:
        """With shares that suit unequal devices, and a backend that they can run. `needed` are one replica's bytes."""
        ranks_on, size = Counter(memories := memories_of(devices, self.machines)), len(devices) // options.dp
        of_each = [self.free_memory[memory][0] / ranks_on[memory] for memory in memories]
        room = [min(of_each[rank::size]) for rank in range(size)]  # the replicas are laid out alike
        are_gpus = set(devices) <= {gpu.device for gpu in self.gpus}
        if options.shares is None and are_gpus and min(room) < _ALIKE * max(room):
            options = replace(options, shares=coarse(room))
        elif self.topology and set(devices) == {"cpu"}:
            options = replace(options, shares=self.topology.shares(len(devices), options, needed))
        elif options.shares is None and self.has_cpu_speeds:
            # Only decoding counts here, since it is what more hosts make faster.
            rates = [each.speed.bandwidth(len(each.ranks)) for each in self.machines if each.speed for _ in each.ranks]
            resources = list(map(RankResources, rates, rates, of_each))
            options = replace(options, shares=balanced_shares(resources, options.dp, needed / options.memory_fraction))
        return replace(options, backend=FALLBACK.name) if options.backend == "auto" and self.obstacle else options

    @property
    def has_cpu_speeds(self) -> bool:
        return self.network is not None and set(self.choices[-1]) == {"cpu"}

    def splits_a_stage(self, tp: int) -> bool:
        """Between hosts."""
        return any(machine.ranks.start % tp for machine in self.machines)

    def rounds_alike(self, backend: str, tp: int) -> bool:
        """Whether a stage's ranks get the same bits from one product."""
        instruction_sets = {each.instruction_set for each in self.machines if self.splits_a_stage(tp)}
        return tp == 1 or PLATFORMS[backend].rounds_alike(instruction_sets, self.gpus)

    def runnable(self, dtype: str) -> str:
        if dtype not in self._runnable:  # so that it warns once
            self._runnable[dtype] = self.platform.runnable_dtype(dtype, self.gpus)
        return self._runnable[dtype]

    def check_kernels(self, options: Options) -> None:
        """For the decoder: says what the devices cannot do."""
        if options.backend not in ("auto", self.platform.name):
            return
        if not self.obstacle:
            self.platform.warn_of_limits(self.gpus)
        elif options.backend == "auto":
            warn(f"The slow {FALLBACK.name} backend runs: {self.obstacle}")
        else:
            raise ShardwiseError(f'backend="{options.backend}" cannot run: {self.obstacle}')

    @cached_property
    def obstacle(self) -> str | None:
        """To the devices' own backend."""
        return self.platform.obstacle(self.gpus)


def choose_route(options: Options, devices: list[str], machines: Sequence[Machine] = ()) -> Route:
    """The first to try."""
    methods = platform_of(devices).all_reduce_methods(devices)
    if options.all_reduce not in ("auto", *methods):
        raise InvalidArgument(
            f"all_reduce={options.all_reduce!r} needs a GPU for every rank, and cannot run on {listed(devices)}. "
            "Leave the option out."
        )
    if options.grid_of(len(devices)).tp == 1 or methods == ("host",):
        return Route()
    shares_gpus = len(set(memories_of(devices, machines))) < len(devices)
    return Route(methods[0] if options.all_reduce == "auto" else options.all_reduce, shares_gpus)
