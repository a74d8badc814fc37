"""Which XLA devices the options come to, and what their process is told."""

import os
from collections.abc import Sequence
from pathlib import Path

from shardwise.backends.xla import discovery
from shardwise.backends.xla.settings import XlaSettings
from shardwise.config import MAX_RANKS, Options
from shardwise.errors import InvalidArgument, explained, warn
from shardwise.host import Host

NO_XLA_TRAINING = (
    'Training, and any other program on every rank, cannot run on devices="xla", which is for inference through '
    'LLM, load and parallelize. Use "cpu" or "cuda".'
)


def free_memory(options: Options, host: Host) -> dict[str, tuple[int, str]]:
    """For each device that the model will use, in order. By default that is all of them."""
    listed = options.devices if isinstance(options.devices, list) else [options.devices] * (":" in options.devices)
    wanted = _indices(listed) or list(range(0 if options.tp == "auto" else int(options.tp)))
    if options.tp not in ("auto", len(wanted)):
        raise InvalidArgument(f'{options.tp} ranks cannot share {options.devices}. Use devices="xla", or a list.')
    found = discovery.survey(min(max(wanted, default=0) + 1, MAX_RANKS))
    is_host = found.platform == "cpu"
    if max(wanted, default=0) >= len(found.free):
        advice = f"Raise {discovery.HOST_DEVICES_FLAG} in XLA_FLAGS, or leave it out." if is_host else "Use fewer."
        raise InvalidArgument(
            f"The model needs {max(wanted) + 1} XLA devices, and JAX has {len(found.free)} ({found.kind}). {advice}"
        )
    if is_host and not (
        os.environ.get("JAX_PLATFORMS") or discovery.HOST_DEVICES_FLAG in os.environ.get("XLA_FLAGS", "")
    ):
        warn('JAX has no accelerator, so the model runs on host devices, which are slower than devices="cpu".')
    wanted = wanted or list(range(len(found.free)))
    free, owner = host.free_memory()
    shared = free // len(wanted), f"a device's part of {owner}"
    return {
        f"xla:{index}": shared if (own := found.free[index]) is None else (own, f"xla:{index} ({found.kind})")
        for index in wanted
    }


def settings_for(options: Options, devices: Sequence[str]) -> XlaSettings:
    folder = None if options.dump_programs is None else Path(options.dump_programs).expanduser().absolute()
    if folder:
        with explained(f"dump_programs cannot be {str(folder)!r}", InvalidArgument):
            folder.mkdir(parents=True, exist_ok=True)
    return XlaSettings(tuple(_indices(devices)), options.buckets or {}, folder)


def _indices(devices: Sequence[str]) -> list[int]:
    return [int(device.partition(":")[2]) for device in devices]
