"""Which devices and back end the options come to, and how much memory each device has free."""

import os

from shardwise import native
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.ranks.host import Host
from shardwise.startup.options import Options

FreeMemory = dict[str, tuple[int, str]]  # by device: bytes, and what has them


def device_choices(options: Options, host: Host) -> list[list[str]]:
    """Lists of one device for each rank, fewest ranks first. The first that holds the model is used."""
    devices, ranks = options.devices, None if options.tp == "auto" else int(options.tp)
    if devices in ("auto", "cpu"):
        return [["cpu"] * (ranks or len({core.node for core in host.cores()}))]
    if devices in ("cuda", "xpu"):
        present = [f"{devices}:{index}" for index in range(_count(devices))]
        if len(present) < (ranks or 1):
            raise InvalidArgument(f"devices={devices!r} needs {ranks or 1} of them, and PyTorch sees {len(present)}.")
        return [present[:count] for count in ([ranks] if ranks else range(1, len(present) + 1))]
    named = devices if isinstance(devices, list) else [devices] * (ranks or 1)
    for device in set(named) - {"cpu"}:
        kind, _, index = device.partition(":")
        if int(index or 0) >= _count(kind):
            raise InvalidArgument(f"There is no device {device!r}: PyTorch sees {_count(kind)} of that kind.")
    return [[f"{device}:0" if device in ("cuda", "xpu") else device for device in named]]


def choose_backend(options: Options, devices: list[str]) -> str:
    on_cpus = set(devices) == {"cpu"}
    if options.backend == "auto":
        return "cpu" if on_cpus and native.is_built() else "reference"
    if options.backend == "cpu" and not on_cpus:
        raise InvalidArgument(f'backend="cpu" cannot run on {", ".join(devices)}. Use backend="reference".')
    if options.backend == "cpu" and not native.is_built():
        raise ShardwiseError(f'backend="cpu" needs the native module, which was not built. {native.BUILD_ADVICE}')
    is_interpreted = on_cpus and os.environ.get("TRITON_INTERPRET") == "1"
    if options.backend == "cuda" and not is_interpreted and not all(each.startswith("cuda") for each in devices):
        raise InvalidArgument(
            f'backend="cuda" needs an NVIDIA GPU for every rank, and cannot run on {", ".join(dict.fromkeys(devices))}. '
            "Leave the option out."
        )
    return options.backend


def free_memory_of(devices: list[str], host: Host) -> FreeMemory:
    return {device: free_memory(device, host) for device in {"cpu", *devices}}


def free_memory(device: str, host: Host) -> tuple[int, str]:
    if device in ("cpu", "mps"):
        return host.free_memory()
    import torch

    return torch.get_device_module(device).mem_get_info(device)[0], device


def _count(kind: str) -> int:
    import torch

    return int(torch.get_device_module(kind).device_count())
