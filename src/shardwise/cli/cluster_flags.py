"""The flags of `shardwise plan` that describe a cluster, and what is assumed in their absence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from shardwise.config import MAX_RANKS
from shardwise.declarations import Group, Option, spelling
from shardwise.errors import InvalidArgument, check_integer
from shardwise.planning.hardware import Hardware, Link
from shardwise.sharding.sizes import ARITHMETIC, BANDWIDTH, LATENCY, SIZE, Quantity

_Count = Annotated[int | None, Option(Group.CLUSTER)]
_Amount = Annotated[str | None, Option(Group.CLUSTER)]


@dataclass(kw_only=True)
class ClusterFlags:
    hosts: _Count = None
    """Plan for a cluster of this many hosts, instead of this machine. At most 256 devices in all."""
    devices_per_host: _Count = None
    """GPUs in each host, or NUMA nodes for CPUs."""
    device_memory: _Amount = None
    """Each device's free memory, such as 80GB or 80GiB."""
    memory_bandwidth: _Amount = None
    """Each device's memory bandwidth, such as 3.35TB/s."""
    flops: _Amount = None
    """Each device's peak compute (dense 16-bit on GPUs, float32 on CPUs), such as 989TFLOP/s."""
    link_bandwidth: _Amount = None
    """The one-way bandwidth between devices of a host, such as 450GB/s."""
    link_latency: _Amount = None
    """The one-way latency between devices of a host, such as 3us."""
    network_bandwidth: _Amount = None
    """Each host's one-way network bandwidth, such as 400Gb/s."""
    network_latency: _Amount = None
    """The one-way latency between hosts, such as 10us."""
    batch: _Count = None
    """Requests that run at once, over all replicas. Default: 16."""
    context: _Count = None
    """The tokens in each request. Default: 2048, or the model's limit if that is less."""


class _Figure(NamedTuple):
    quantity: Quantity | None  # None for a count
    cuda: Any  # by default: hosts of eight H100 SXM
    cpu: Any


_FIGURES = {
    "hosts": _Figure(None, 1, 1),
    "devices_per_host": _Figure(None, 8, 1),
    "device_memory": _Figure(SIZE, "80GB", "64GB"),
    "memory_bandwidth": _Figure(BANDWIDTH, "3.35TB/s", "100GB/s"),
    "flops": _Figure(ARITHMETIC, "989TFLOP/s", "1TFLOP/s"),
    "link_bandwidth": _Figure(BANDWIDTH, "450GB/s", "10GB/s"),
    "link_latency": _Figure(LATENCY, "3us", "1us"),
    "network_bandwidth": _Figure(BANDWIDTH, "400Gb/s", "10Gb/s"),
    "network_latency": _Figure(LATENCY, "10us", "1ms"),
}


def spelled(flags: Mapping[str, Any]) -> str:
    return " ".join(spelling(name) if value is True else f"{spelling(name)} {value}" for name, value in flags.items())


def read_hardware(given: Mapping[str, Any], devices: Any) -> tuple[Hardware, dict[str, Any]]:
    """With the flags that were assumed and have an effect."""
    if not given.keys() & _FIGURES.keys():
        raise InvalidArgument(f"{spelled(given)} is for a described cluster. Give --hosts too.")
    if devices not in ("auto", "cpu", "cuda"):
        raise InvalidArgument(f"For a described cluster, --devices must be cpu or cuda, not {devices!r}.")
    kind, assumed = ("cuda", {"devices": "cuda"}) if devices == "auto" else (devices, {})
    assumed |= {name: getattr(figure, kind) for name, figure in _FIGURES.items() if name not in given}
    values: dict[str, Any] = {}
    for name, figure in _FIGURES.items():
        flag, value = spelling(name), (assumed | dict(given))[name]
        values[name] = (
            figure.quantity.read(flag, value) if figure.quantity else check_integer(flag, value, 1, MAX_RANKS)
        )
    for link, members in (("link", "devices_per_host"), ("network", "hosts")):
        names = f"{link}_bandwidth", f"{link}_latency"
        values[link] = Link(*map(values.pop, names))
        assumed = {name: value for name, value in assumed.items() if values[members] > 1 or name not in names}
    return Hardware(kind, **values), assumed
