"""Rank processes that start before their arguments are known, so that their imports overlap the caller's.

Imports are most of the start of a model that was opened before. This module needs none of the slow ones.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

KEPT_BYTES = 1 << 29  # of memory that the last call used and the next one may
# A training step frees all its activations, and faulting them in again would take a tenth of the next step.
_FOR_TRAINING = ("hugetlb=1", f"mmap_threshold={32 << 20}", f"trim_threshold={4 << 30}")
# By default torch's threads spin for milliseconds when they wait, on cores that another process may need. On a busy
# machine, every operation then lasts as long.
BRIEF_SPINS = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "8000"}
COMMAND = sys.executable, "-P", "-m", "shardwise.worker"


class _Spare(NamedTuple):
    process: "subprocess.Popen[bytes]"
    connection: socket.socket
    environment: Mapping[str, str]


_spares = ContextVar[list[_Spare] | None]("spares", default=None)


def rank_environment(keeps_freed_memory: bool = False, runs_users_program: bool = False) -> Mapping[str, str]:
    defaults = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(KEPT_BYTES)} if keeps_freed_memory else {}
    if runs_users_program:
        defaults = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in _FOR_TRAINING), **BRIEF_SPINS}
    return {
        **defaults,
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),  # the caller's packages, however found
        "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for every core
    }


@contextlib.contextmanager
def spare_ranks(count: int) -> Iterator[None]:
    """Has that many, with those of an enclosing block. Any that are left at the end are ended."""
    spares = _spares.get() or []
    former = _spares.set(spares)
    try:
        with contextlib.suppress(OSError):  # starting the real ranks will report it
            while len(spares) < count:
                spares.append(_start())
        yield
    finally:
        _spares.reset(former)
        while spares:
            process, connection, _ = spares.pop()
            process.kill()
            connection.close()
            process.wait()


def claim_spare(
    arguments: Sequence[str], descriptors: Sequence[int], environment: Mapping[str, str]
) -> "subprocess.Popen[bytes] | None":
    """One that is now the rank with these arguments. A descriptor may be -1."""
    spares = _spares.get()
    if not spares or spares[-1].environment != environment:
        return None
    process, connection, _ = spares.pop()
    with connection, contextlib.suppress(OSError):  # its death is reported as any rank's
        message = json.dumps([arguments, descriptors]).encode()
        socket.send_fds(connection, [message], [each for each in descriptors if each >= 0])
    return process


def _start() -> _Spare:
    (ours, theirs), environment = socket.socketpair(), rank_environment()
    with theirs:
        process = subprocess.Popen(
            [*COMMAND, "generation", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
    return _Spare(process, ours, environment)
