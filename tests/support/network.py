"""Two hosts on this machine: network namespaces that are joined by one link, and have no route out."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from dataclasses import dataclass

import pytest

from support.processes import eventually, is_running


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words, mount=None):
        """`mount` is a folder, and the path at which only this command and its children see it."""
        shown = ["sh", "-ec", 'mount --bind "$1" "$2"; shift 2; exec "$@"', "sh", *mount] if mount else []
        return ["ip", "netns", "exec", self.namespace, *map(str, [*shown, *words])]

    def pids(self):
        return [pid for pid in map(int, _ip("netns", "pids", self.namespace).split()) if is_running(pid)]

    def set_link(self, state):
        _ip("-n", self.namespace, "link", "set", "link0", state)

    def kill(self):
        """Only the test's own processes are in its namespace."""
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def falls_empty(self, seconds=20):
        return eventually(lambda: not self.pids(), seconds)


@contextlib.contextmanager
def two_hosts():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    hosts = [Host(f"shardwise-{uuid.uuid4().hex[:8]}", f"10.77.0.{number}") for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                _ip("netns", "add", host.namespace)
                stack.callback(_ip, "netns", "delete", host.namespace)
                stack.callback(host.kill)
            first, second = (("link0", "netns", host.namespace) for host in hosts)
            _ip("link", "add", *first, "type", "veth", "peer", "name", *second)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr.strip()}")
        for host in hosts:
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "link0")
            _ip("-n", host.namespace, "link", "set", "lo", "up")
            host.set_link("up")
            assert "default" not in _ip("-n", host.namespace, "route")
        yield hosts
