"""What this machine, or this container, has to give: cores, memory and their limits."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from shardwise import system

_NODES = "sys/devices/system/node"
_EFFICIENCY_SPEED = 0.5  # of Intel's efficiency cores, whose vector units are half as wide
_SPEED_STEPS = 8  # coarse, so that cores of one kind with different top clocks count as equal


@dataclass(frozen=True)
class Core:
    node: int  # that its memory comes from: its own, or else the nearest that this process may use
    cpus: tuple[int, ...]  # its hardware threads
    speed: float = 1.0  # relative to the fastest kind of core


class Node(NamedTuple):
    """A NUMA node's memory."""

    free: int
    bandwidth: float | None = None  # bytes a second, if the firmware states it


class MemoryPolicy(NamedTuple):
    """As numactl sets it. The ranks inherit it."""

    mode: str  # such as "default", "bind", "prefer" or "interleave"
    nodes: list[int]


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")

    def cores(self) -> list[Core]:
        """The physical cores within the affinity mask, in order of NUMA node, and the faster first."""
        siblings: dict[tuple[int, str], list[int]] = {}
        for cpu in system.allowed_cpus():
            folder = self.root / f"sys/devices/system/cpu/cpu{cpu}"
            node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
            core = _read(folder / "topology/thread_siblings_list") or str(cpu)
            siblings.setdefault((node, core), []).append(cpu)
        homes, speeds = self._homes({node for node, _ in siblings}), self._speeds([own[0] for own in siblings.values()])
        cores = [Core(homes[node], tuple(cpus), speeds[cpus[0]]) for (node, _), cpus in siblings.items()]
        return sorted(cores, key=lambda core: (core.node, -core.speed, core.cpus))

    def nodes(self) -> dict[int, Node]:
        """Those that have memory which this process may use, with or without cores. Empty if the system has no NUMA."""
        # The kernel shows the effective cpuset.mems here, under both versions of control groups.
        cpuset = re.search(r"^Mems_allowed_list:(.*)", _read(self.root / "proc/self/status"), re.MULTILINE)
        policy, nodes = self.memory_policy(), self._nodes_with_memory()
        for allowed in (_numbers(cpuset[1]) if cpuset else [], policy.nodes if policy.mode == "bind" else []):
            nodes = {number: node for number, node in nodes.items() if number in allowed} or nodes
        return nodes

    def memory_policy(self) -> MemoryPolicy:
        with contextlib.suppress(OSError), (self.root / "proc/self/numa_maps").open(errors="replace") as maps:
            # An address, and then mode[=flags][:nodes]. The program's own code has no policy but the process's.
            if found := re.match(r"\w+ ([a-z ()]+?)(?:=[a-z|]+)?:([\d,-]+)(?:\s|$)", maps.readline()):
                return MemoryPolicy(found[1], _numbers(found[2]))
        return MemoryPolicy("default", [])

    def is_amd(self) -> bool:
        return "AuthenticAMD" in _read(self.root / "proc/cpuinfo")

    def cpu_quota(self) -> float | None:
        """How many cores' worth of time the control groups allow."""
        quotas = []
        for group in self._groups("cpu"):
            words = (
                _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
            )
            quota, _, period = words.partition(" ")
            if quota.isdigit():
                quotas.append(int(quota) / int(period))
        return min(quotas, default=None)

    def free_memory(self) -> tuple[int, str]:
        """The bytes that can still be had, and what sets that limit."""
        available = _counters(self.root / "proc/meminfo").get("MemAvailable:")
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = [(total if available is None else available * 1024, "this machine")]
        if len(nodes := self.nodes()) < len(self._nodes_with_memory()):
            owner = f"the cpuset or memory policy, which allows only NUMA node{'s' * (len(nodes) > 1)}"
            limits.append((sum(node.free for node in nodes.values()), f"{owner} {format_numbers(nodes)},"))
        for group in self._groups("memory"):
            # Above memory.high nothing is killed, but the kernel stalls the group until it has shrunk.
            stated = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
            if (limit := min(map(int, filter(str.isdigit, stated)), default=None)) is not None:
                used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
                stat = _counters(group / "memory.stat")
                # Cached files count as used, but the kernel drops them on demand.
                cached = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
                limits.append((max(0, limit - max(0, used - cached)), "this container's memory limit"))
        return min(limits)

    def out_of_memory_kills(self) -> int:
        """How many processes of this control group (or else this machine) were killed for lack of memory."""
        files = [group / name for group in self._groups("memory") for name in ("memory.events", "memory.oom_control")]
        counts = (_counters(path).get("oom_kill") for path in [*files, self.root / "proc/vmstat"])
        return next((count for count in counts if count is not None), 0)

    def _nodes_with_memory(self) -> dict[int, Node]:
        nodes = {}
        for number in _numbers(_read(self.root / _NODES / "online")):
            folder = self.root / _NODES / f"node{number}"
            sizes = {name: int(size) << 10 for name, size in re.findall(r"(\S+): +(\d+) kB", _read(folder / "meminfo"))}
            if sizes.get("MemTotal"):
                free = sum(sizes.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable"))
                # In MB/s. Class 1 is from the nearest CPUs, and the older class 0 from the nearest device of any kind.
                rates = (_read(folder / f"access{kind}/initiators/read_bandwidth") for kind in (1, 0))
                nodes[number] = Node(free, next((1e6 * int(rate) for rate in rates if rate.isdigit()), 0) or None)
        return nodes

    def _homes(self, nodes: Iterable[int]) -> dict[int, int]:
        """For the cores of each of these nodes, where their pages go."""
        usable, online = self.nodes(), _numbers(_read(self.root / _NODES / "online"))
        choices = [node for node in self.memory_policy().nodes if node in usable] or list(usable)
        homes = {}
        for node in nodes:
            distances = dict(zip(online, _read(self.root / _NODES / f"node{node}/distance").split(), strict=False))
            by_distance = sorted((each != node, int(distances.get(each, 0)), each) for each in choices)
            homes[node] = by_distance[0][-1] if choices else node
        return homes

    def _speeds(self, cpus: list[int]) -> dict[int, float]:
        """Intel's hybrid processors list their performance cores. Arm's give each core a capacity."""
        if performance := _numbers(_read(self.root / "sys/devices/cpu_core/cpus")):
            return {cpu: 1.0 if cpu in performance else _EFFICIENCY_SPEED for cpu in cpus}
        stated = {cpu: int(_read(self.root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in cpus}
        if not all(stated.values()):
            return dict.fromkeys(cpus, 1.0)
        most = max(stated.values())
        return {cpu: max(1, round(_SPEED_STEPS * each / most)) / _SPEED_STEPS for cpu, each in stated.items()}

    def _groups(self, controller: str) -> Iterator[Path]:
        """This process's control group and its ancestors, whose limits also hold, in versions 1 and 2."""
        for line in _read(self.root / "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(group.lstrip("/"))
                for folder in (relative, *relative.parents):
                    yield self.root / "sys/fs/cgroup" / controllers / folder


def format_numbers(numbers: Iterable[int]) -> str:
    """As the kernel lists CPUs and nodes: 0-3,8."""
    groups = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _numbers(listed: str) -> list[int]:
    runs = re.findall(r"(\d+)(?:-(\d+))?", listed)
    return [number for first, last in runs for number in range(int(first), int(last or first) + 1)]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _counters(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, _read(path).splitlines())}
