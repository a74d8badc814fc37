"""Which XLA devices there are. Another process asks JAX, since a TPU belongs to the first process that opens it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

from shardwise.distributed.caller.spare_ranks import rank_environment
from shardwise.errors import ShardwiseError, install_advice

HOST_DEVICES_FLAG = "--xla_force_host_platform_device_count"
_SURVEY_SECONDS = 300


class Survey(NamedTuple):
    platform: str  # "cpu" for host devices
    kind: str
    free: list[int | None]  # bytes, by device; None where the plug-in does not say


def survey(host_devices: int) -> Survey:
    if find_spec("jax") is None:
        raise ShardwiseError(f'devices="xla" needs JAX. {install_advice("xla")}')
    command = [sys.executable, "-P", "-m", __name__, str(host_devices)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=rank_environment(), timeout=_SURVEY_SECONDS)
    except subprocess.TimeoutExpired:
        raise ShardwiseError(f"JAX did not list its devices within {_SURVEY_SECONDS} seconds.") from None
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise ShardwiseError(f"JAX cannot open its devices: {reason}\nOnly one process at a time can use a TPU.")
    return Survey(*json.loads(done.stdout.splitlines()[-1]))


def local_devices(host_devices: int) -> list[Any]:
    """Without an accelerator there are that many, unless the user has chosen a number."""
    flags = os.environ.get("XLA_FLAGS", "")
    if HOST_DEVICES_FLAG not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {HOST_DEVICES_FLAG}={host_devices}"
    import jax

    return list(jax.local_devices())


def _free_bytes(device: Any) -> int | None:
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if stats.get("bytes_limit") else None


if __name__ == "__main__":
    found = local_devices(int(sys.argv[1]))
    print(json.dumps([found[0].platform, found[0].device_kind, list(map(_free_bytes, found))]))
