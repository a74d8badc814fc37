"""The backends, in the order in which they are tried."""

from collections.abc import Sequence

from shardwise.backends.cpu.platform import CpuPlatform
from shardwise.backends.cuda.platform import CudaPlatform
from shardwise.backends.platform import Platform, kinds_of
from shardwise.backends.reference.platform import ReferencePlatform
from shardwise.backends.xla.platform import XlaPlatform

PLATFORMS: dict[str, Platform] = {
    each.name: each for each in (CudaPlatform(), XlaPlatform(), CpuPlatform(), ReferencePlatform())
}
FALLBACK = PLATFORMS["reference"]  # plain PyTorch, which also stands for a model's own code


def platform_of(devices: object) -> Platform:
    """The one that speaks for a device, or for a list of them. It need not be the one that runs on them."""
    kinds = kinds_of([*map(str, devices)] if isinstance(devices, list | tuple) else [str(devices)])
    return next((each for each in PLATFORMS.values() if kinds & set(each.device_kinds)), FALLBACK)


def choose_platform(backend: str, devices: Sequence[str]) -> Platform:
    """The one that runs the decoder."""
    if backend != "auto":
        PLATFORMS[backend].check_devices(devices)
        return PLATFORMS[backend]
    return next((each for each in PLATFORMS.values() if each.runs_on(devices) and not each.obstacle()), FALLBACK)
