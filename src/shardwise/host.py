"""What this machine, or this container, has to give: cores, memory and their limits."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shardwise import system


@dataclass(frozen=True)
class Core:
    node: int
    cpus: tuple[int, ...]  # its hardware threads


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")

    def cores(self) -> list[Core]:
        """The physical cores within the affinity mask, in order of NUMA node."""
        siblings: dict[tuple[int, str], list[int]] = {}
        for cpu in system.allowed_cpus():
            folder = self.root / f"sys/devices/system/cpu/cpu{cpu}"
            node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
            core = _read(folder / "topology/thread_siblings_list") or str(cpu)
            siblings.setdefault((node, core), []).append(cpu)
        return sorted((Core(node, tuple(cpus)) for (node, _), cpus in siblings.items()), key=lambda c: c.node)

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
        for group in self._groups("memory"):
            limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
            if limit.isdigit():
                used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
                stat = _counters(group / "memory.stat")
                # Cached files count as used, but the kernel drops them on demand.
                cached = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
                limits.append((max(0, int(limit) - max(0, used - cached)), "this container's memory limit"))
        return min(limits)

    def out_of_memory_kills(self) -> int:
        """How many processes of this control group (or else this machine) were killed for lack of memory."""
        files = [group / name for group in self._groups("memory") for name in ("memory.events", "memory.oom_control")]
        counts = (_counters(path).get("oom_kill") for path in [*files, self.root / "proc/vmstat"])
        return next((count for count in counts if count is not None), 0)

    def _groups(self, controller: str) -> Iterator[Path]:
        """This process's control group and its ancestors, whose limits also hold, in versions 1 and 2."""
        for line in _read(self.root / "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(group.lstrip("/"))
                for folder in (relative, *relative.parents):
                    yield self.root / "sys/fs/cgroup" / controllers / folder


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _counters(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, _read(path).splitlines())}
