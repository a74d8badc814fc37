"""Under devices="auto", running a model on the CPUs if the GPUs cannot hold it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shardwise.backends.registry import FALLBACK, platform_of
from shardwise.config import Options
from shardwise.logger import warn
from shardwise.planning.memory import NotEnoughMemory

Loaded = TypeVar("Loaded")


def on_gpus_or_cpus(load: Callable[[Options], Loaded], options: Options) -> Loaded:
    """`load` must find the lack of memory before it reads any weights, and leave no ranks behind."""
    try:
        return load(options)
    except NotEnoughMemory as error:
        if not may_use_cpus(error, options):
            raise
        on_gpus = str(error)
    warn(f"The model does not fit on the GPUs, so the CPUs are tried, which is much slower. {on_gpus}")
    try:
        return load(replace(options, devices="cpu"))
    except NotEnoughMemory as error:
        raise NotEnoughMemory(f"{on_gpus} It does not fit on the CPUs either: {error}") from None


def may_use_cpus(lack: NotEnoughMemory, options: Options) -> bool:
    """Not if an option asks for GPUs, or was chosen for the size of their memory."""
    is_open = options.backend in ("auto", FALLBACK.name) and options.all_reduce in ("auto", "host")
    is_open &= not options.given(("devices", "cluster", "memory_fraction", "shares"))
    return is_open and platform_of(lack.device).yields_to_cpus
