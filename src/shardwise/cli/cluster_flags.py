"""The flags of `shardwise plan` that describe a cluster, and what is assumed in their absence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from shardwise.config import MAX_RANKS
from shardwise.declarations import Group, Option, check_fields, integer, spelling
from shardwise.distributed.link_speed import Link
from shardwise.errors import InvalidArgument
from shardwise.planning.hardware import Hardware
from shardwise.sharding.sizes import ARITHMETIC, BANDWIDTH, LATENCY, SIZE

_Devices = Annotated[int | None, Option(Group.CLUSTER, integer(1, MAX_RANKS))]
_Bandwidth = Annotated[str | None, Option(Group.CLUSTER, BANDWIDTH.read)]
_Latency = Annotated[str | None, Option(Group.CLUSTER, LATENCY.read)]


@dataclass(kw_only=True)
class ClusterFlags:
    hosts: _Devices = None
    """Plan for a cluster of this many hosts, instead of this machine. At most 256 devices in all."""
    devices_per_host: _Devices = None
    """GPUs in each host, or NUMA nodes for CPUs."""
    device_memory: Annotated[str | None, Option(Group.CLUSTER, SIZE.read)] = None
    """Each device's free memory, such as 80GB or 80GiB."""
    memory_bandwidth: _Bandwidth = None
    """Each device's memory bandwidth, such as 3.35TB/s."""
    host_bandwidth: _Bandwidth = None
    """What all the devices of a host can read together, such as 100GB/s. Default: the sum of theirs."""
    flops: Annotated[str | None, Option(Group.CLUSTER, ARITHMETIC.read)] = None
    """Each device's peak compute (dense 16-bit on GPUs, float32 on CPUs), such as 989TFLOP/s."""
    link_bandwidth: _Bandwidth = None
    """The one-way bandwidth between devices of a host, such as 450GB/s."""
    link_latency: _Latency = None
    """The one-way latency between devices of a host, such as 3us."""
    network_bandwidth: _Bandwidth = None
    """Each host's one-way network bandwidth, such as 400Gb/s."""
    network_latency: _Latency = None
    """The one-way latency between hosts, such as 10us."""
    batch: Annotated[int | None, Option(Group.CLUSTER)] = None
    """Requests that run at once, over all replicas. Default: 16."""
    context: Annotated[int | None, Option(Group.CLUSTER)] = None
    """The tokens in each request. Default: 2048, or the model's limit if that is less."""


# By kind of device. Those for GPUs are of hosts with eight H100 SXM.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "hosts": {"cuda": 1, "cpu": 1},
    "devices_per_host": {"cuda": 8, "cpu": 1},
    "device_memory": {"cuda": "80GB", "cpu": "64GB"},
    "memory_bandwidth": {"cuda": "3.35TB/s", "cpu": "100GB/s"},
    "host_bandwidth": {"cuda": None, "cpu": None},
    "flops": {"cuda": "989TFLOP/s", "cpu": "1TFLOP/s"},
    "link_bandwidth": {"cuda": "450GB/s", "cpu": "10GB/s"},
    "link_latency": {"cuda": "3us", "cpu": "1us"},
    "network_bandwidth": {"cuda": "400Gb/s", "cpu": "10Gb/s"},
    "network_latency": {"cuda": "10us", "cpu": "100us"},
}


def spelled(flags: Mapping[str, Any]) -> str:
    return " ".join(spelling(name) if value is True else f"{spelling(name)} {value}" for name, value in flags.items())


def read_hardware(given: Mapping[str, Any], devices: Any) -> tuple[Hardware, dict[str, Any]]:
    """With the flags that were assumed and have an effect."""
    if not given.keys() & _DEFAULTS.keys():
        raise InvalidArgument(f"{spelled(given)} is for a described cluster. Give --hosts too.")
    if devices not in ("auto", "cpu", "cuda"):
        raise InvalidArgument(f"For a described cluster, --devices must be cpu or cuda, not {devices!r}.")
    kind, assumed = ("cuda", {"devices": "cuda"}) if devices == "auto" else (devices, {})
    assumed |= {name: by_kind[kind] for name, by_kind in _DEFAULTS.items() if name not in given and by_kind[kind]}
    flags = ClusterFlags(**{name: given.get(name, by_kind[kind]) for name, by_kind in _DEFAULTS.items()})
    check_fields(flags, spelling)  # which turns the amounts into numbers
    values = {name: getattr(flags, name) for name in _DEFAULTS if getattr(flags, name) is not None}
    for link, count in (("link", "devices_per_host"), ("network", "hosts")):
        names = f"{link}_bandwidth", f"{link}_latency"
        values[link] = Link(*map(values.pop, names))
        assumed = {name: value for name, value in assumed.items() if values[count] > 1 or name not in names}
    return Hardware(kind, **values), assumed
