"""Asking a server for a fork. As a script, this stands in for the `python` command."""

import contextlib
import itertools
import json
import os
import select
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

SERVERS = "TEST_FORK_SERVERS"  # a variable with the paths of their sockets; without it, processes start fresh
NUMBER = struct.Struct("i")
PYTHON = [sys.executable, "-P", __file__]  # takes a script or -c, and their arguments
SHARDWISE = [*PYTHON, str(Path(sys.executable).with_name("shardwise"))]

# A fork would miss a change to these variables.
_READ_AT_IMPORT = (
    "CUDA_",
    "HF_",
    "JAX_LOG",
    "LD_",
    "MKL_",
    "OMP_",
    "PYTHONHASHSEED",
    "TORCH_",
    "TRANSFORMERS_",
    "TRITON_",
)
_SETTINGS = "TEST_FORK_SETTINGS"
_turns = itertools.count()


def variables_for(servers):
    """What makes processes fork from servers that were started with the present environment."""
    return {SERVERS: os.pathsep.join(map(str, servers)), _SETTINGS: _settings(os.environ)}


@contextlib.contextmanager
def fresh_processes():
    servers = os.environ.pop(SERVERS, None)
    try:
        yield
    finally:
        if servers:
            os.environ[SERVERS] = servers


def _settings(environment):
    return repr(sorted(item for item in environment.items() if item[0].startswith(_READ_AT_IMPORT)))


def _can_fork(environment):
    return SERVERS in environment and environment[_SETTINGS] == _settings(environment)


class Fork:
    """As much of Popen as the pool uses. `descriptors` maps the fork's numbers to ours."""

    def __init__(self, arguments, environment, descriptors):
        servers = environment[SERVERS].split(os.pathsep)
        request = {
            "arguments": arguments,
            "environment": dict(environment),
            "descriptors": list(descriptors),
            "folder": str(Path.cwd()),
            "cpus": list(os.sched_getaffinity(0)),
            "caller": os.getpid(),
        }
        self._arguments, self._status, self._waiting = arguments, None, threading.Lock()
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(servers[next(_turns) % len(servers)])
        socket.send_fds(self._connection, [b"\0"], list(descriptors.values()))
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._receive()

    def kill(self):
        with contextlib.suppress(OSError):  # it has ended
            self._connection.shutdown(socket.SHUT_WR)

    def wait(self, timeout=None):
        with self._waiting:
            if self._status is None:
                poller = select.poll()
                poller.register(self._connection, select.POLLIN)
                if not poller.poll(timeout and 1000 * timeout):
                    raise subprocess.TimeoutExpired(self._arguments, timeout)
                with self._connection:
                    self._status = self._receive()
        return self._status

    def _receive(self):
        if not (number := self._connection.recv(NUMBER.size, socket.MSG_WAITALL)):
            raise ConnectionError("The tests' fork server has ended.")
        return NUMBER.unpack(number)[0]


def fork_ranks():
    """From now on, this process's pools fork their ranks whenever the environment allows."""
    from shardwise.distributed.caller import local_pool

    local_pool.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _start_rank})


def _start_rank(command, *, pass_fds, stdout, env, **options):
    if not _can_fork(env):
        return subprocess.Popen(command, pass_fds=pass_fds, stdout=stdout, env=env, **options)
    assert options == {"stdin": subprocess.DEVNULL, "start_new_session": True}, "a fork would ignore other options"
    with Path(os.devnull).open("r+b") as null:
        standard = {0: null.fileno(), 1: null.fileno() if stdout == subprocess.DEVNULL else 1, 2: 2}
        return Fork(command[1:], env, standard | {each: each for each in pass_fds})


if __name__ == "__main__":
    if not _can_fork(os.environ):
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    if (status := Fork(sys.argv[1:], os.environ, {0: 0, 1: 1, 2: 2}).wait()) < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)
