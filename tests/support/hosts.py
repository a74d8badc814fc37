"""Made-up /proc and /sys trees."""

from typing import NamedTuple

from shardwise import system
from shardwise.host import Host, format_numbers


class FakeNode(NamedTuple):
    cores: int
    gigabytes: float = 64  # in all and free
    socket: int | None = None  # by default, one of its own
    megabytes_per_second: int | None = None


def fake_host(root, files):
    for name, text in ({"proc/self/cgroup": "0::/\n"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Host(root)


def topology_files(nodes, smt=False, cpus=None):
    """Cores are numbered node by node, or else as in `cpus`. Their second hardware threads come after all the first."""
    count = sum(node.cores for node in nodes)
    unused, files = iter(cpus or range(count)), {"sys/devices/system/node/online": format_numbers(range(len(nodes)))}
    for number, node in enumerate(nodes):
        folder, size = f"sys/devices/system/node/node{number}", int(node.gigabytes * 1e9 / 1024)
        sizes = {"MemTotal": size, "MemFree": size - size // 2, "Active(file)": 0, "Inactive(file)": size // 2}
        files[f"{folder}/meminfo"] = "".join(f"Node {number} {name}:  {kb} kB\n" for name, kb in sizes.items())
        near = [node.socket is not None and other.socket == node.socket for other in nodes]
        files[f"{folder}/distance"] = " ".join(
            "10" if i == number else "12" if near[i] else "21" for i in range(len(nodes))
        )
        if node.megabytes_per_second:
            files[f"{folder}/access0/initiators/read_bandwidth"] = str(node.megabytes_per_second)
        for _ in range(node.cores):
            siblings = [first := next(unused), first + count][: 1 + smt]
            for cpu in siblings:
                files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = format_numbers(siblings)
                files[f"sys/devices/system/cpu/cpu{cpu}/node{number}"] = ""
    return files | {"proc/meminfo": f"MemAvailable: {int(sum(node.gigabytes for node in nodes) * 1e9 / 1024)} kB"}


def capacity_files(by_cpu):
    return {f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": str(capacity) for cpu, capacity in by_cpu.items()}


def pretend(monkeypatch, root, files, cpus=None):
    """Makes this the host that the caller finds. The affinity mask has `cpus`, or else all that the files name."""
    named = {int(name.split("/")[4][3:]) for name in files if name.startswith("sys/devices/system/cpu/cpu")}
    monkeypatch.setattr(system, "allowed_cpus", lambda: sorted(cpus or named))
    monkeypatch.setattr(Host.__init__, "__defaults__", (root,))
    return fake_host(root, files)
