"""What the caller asks of a cluster's hosts before their ranks load: their devices, and their own checkpoint."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from shardwise import native
from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.distributed.host_agent import AgentClient
from shardwise.errors import ShardwiseError
from shardwise.frontend.cluster.downloads import fetch_shards, fetch_towers
from shardwise.frontend.cluster.host_checkpoint import HostCheckpoint, Weights, read_copies, reading_from
from shardwise.frontend.cluster.speeds import with_speeds
from shardwise.host import Host
from shardwise.planning.devices import AvailableDevices, Machine, memory_on
from shardwise.planning.sources import adapted_source, adapter_source, draft_source, model_source, unmerged_sources

Job = TypeVar("Job")


class Assignment(NamedTuple):
    """What one host was given to do."""

    ranks: range
    model: str  # as that host names it
    cpus: float | None = None  # that Ray has set aside


@dataclass(frozen=True)
class ClusterDevices(AvailableDevices):
    obstacles: Sequence[str] = ()

    @property
    def obstacle(self) -> str | None:
        return next(iter(self.obstacles), None)


@dataclass
class Cluster:
    assignments: dict[AgentClient, Assignment]
    devices: str  # that the hosts may use
    close: Callable[[], None]
    in_parts: bool = False  # whether each host downloads only what its ranks hold
    _reading: list[Future[list[HostCheckpoint]]] = field(default_factory=list)

    @property
    def nodes(self) -> dict[AgentClient, range]:
        return {node: assignment.ranks for node, assignment in self.assignments.items()}

    def survey(self, options: Options) -> AvailableDevices:
        options = replace(options, devices=self.devices)
        answers = [node.start(_survey, for_a_host(options, len(each.ranks))) for node, each in self.assignments.items()]
        available = ClusterDevices([[]], {}, [], machines := list[Machine](), obstacles=(obstacles := list[str]()))
        for index, ((node, assignment), answer) in enumerate(zip(self.assignments.items(), answers, strict=True)):
            own, machine, obstacle = answer.result()
            if machines and ("cpu" in own.choices[0]) != ("cpu" in available.choices[0]):
                raise ShardwiseError(
                    f"Only one of the hosts {machines[0].name} and {node.name} has a GPU that can be used. "
                    'See `shardwise doctor` on each, or give devices="cpu".'
                )
            available.choices[0] += own.choices[0]
            available.gpus.extend(own.gpus)
            for device, (free, owner) in own.free_memory.items():
                available.free_memory[memory_on(index, device)] = free, f"on the host {node.name}, {owner}"
            quota = min(filter(None, (machine.cpu_quota, assignment.cpus)), default=None)
            machines.append(machine._replace(name=node.name, ranks=assignment.ranks, cpu_quota=quota))
            obstacles += [f"on the host {node.name}, {obstacle}"] if obstacle else []
        return with_speeds(available, list(self.assignments), options)

    def agree_on_revision(self, model: object, options: Options) -> Options:
        """A branch on the hub may move between two hosts' requests, so they all get the commit that it is at now."""
        names = {ModelSource.resolve(model), *(each.model for each in self.assignments.values())}
        if options.random_weights or len(names) > 1 or not (commit := model_source(model, options).commit()):
            return options
        pinned, counts = replace(options, revision=commit), list(map(len, self.nodes.values()))
        # Every host merges an adapter into all of the model.
        self.in_parts = min(counts) < sum(counts) // options.dp and not adapted_source(model, pinned).adapters
        return pinned

    def start_reading(self, options: Options) -> None:
        """The hosts find or download their files while the caller does."""
        own = for_a_host(options, 1)
        self._reading = [
            node.start(read_copies, assignment.model, own, self.in_parts)
            for node, assignment in self.assignments.items()
        ]

    def with_own_files(self, jobs: Sequence[Job], expected: Sequence[Weights]) -> list[Job]:
        """Each rank's job with its host's tensors. `expected` has the caller's model, and then any draft."""
        ours, placed = [HostCheckpoint.of(each, self.in_parts) for each in expected], list[Job]()
        for (node, assignment), answer in zip(self.assignments.items(), self._reading, strict=True):
            copies = answer.result()
            for what, own_copy, copy in zip(("checkpoint", "draft"), ours, copies, strict=False):
                if entry := own_copy.first_difference(copy, node):
                    raise ShardwiseError(
                        f"The {what} on the host {node.name} differs from the one here, in its {entry}. "
                        "Give every host the same files, or the same revision."
                    )
            alike = {id(jobs[rank]): jobs[rank] for rank in assignment.ranks}
            own = {key: reading_from(job, copies) for key, job in alike.items()}
            placed += [own[id(jobs[rank])] for rank in assignment.ranks]
        if self.in_parts:
            answers = [node.start(fetch_shards, {i: placed[i] for i in ranks}) for node, ranks in self.nodes.items()]
            fetch_towers(expected)
            for downloaded in as_completed(answers):
                downloaded.result()
        return placed


def for_a_host(options: Options, ranks: int | Literal["auto"]) -> Options:
    """With whole paths, since its agent may run in another folder."""
    sources = {"adapter": adapter_source(options), "draft": draft_source(options)}
    paths: dict[str, Any] = {name: source.name for name, source in sources.items() if source}
    paths["adapters"] = {name: source.name for name, source in unmerged_sources(options).items()}
    if options.cache_dir:
        paths["cache_dir"] = Path(options.cache_dir).expanduser().absolute()
    return replace(options, tp=ranks, pp=1, dp=1, cluster=None, shares=None, tokenizer=None, **paths)


def _survey(options: Options) -> tuple[AvailableDevices, Machine, str | None]:
    """On a host."""
    available = AvailableDevices.find(options, host := Host())
    instruction_set = native.instruction_set() if native.is_built() else ""
    return available, Machine("", range(0), host.cores(), host.cpu_quota(), instruction_set), available.obstacle
