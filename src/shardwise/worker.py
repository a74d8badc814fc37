"""A rank's entry point: `python -m shardwise.worker ROLE ...`."""

import contextlib
import json
import socket
import sys
from importlib import import_module

from shardwise.distributed.worker.process import RankProcess
from shardwise.system import no_garbage_collection

_ROLES = {
    "generation": "engine.worker",
    "module": "autoshard.worker.calls",
    "module_generation": "autoshard.worker.generation",
    "tower": "autoshard.worker.tower",
    "xla_module": "autoshard.worker.xla.calls",
    "program": "spmd.worker",
}


def _serve(process: RankProcess) -> None:
    with no_garbage_collection():
        module = import_module(f"shardwise.{_ROLES[role]}")
    module.serve(process)


def _wait_as_spare(descriptor: int) -> list[str]:
    """The arguments, which the caller sends with the descriptors that a rank would have inherited."""
    with no_garbage_collection(), contextlib.suppress(Exception):  # which is raised again where it can be reported
        import_module(f"shardwise.{_ROLES[role]}")
    with socket.socket(fileno=descriptor) as connection:
        message, received, _, _ = socket.recv_fds(connection, 4096, 16)
    if not message:
        sys.exit()
    arguments, theirs = json.loads(message)
    return [*arguments, *(str(received.pop(0) if each >= 0 else each) for each in theirs)]


role, *arguments = sys.argv[1:]
if len(arguments) == 1:
    arguments = _wait_as_spare(int(arguments[0]))
RankProcess(role, *map(int, arguments)).run(_serve)
