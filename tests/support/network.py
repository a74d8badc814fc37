"""Hosts on this machine: network namespaces that are joined by a switch, and have no route out."""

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

    def signal(self, number):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        """Only the test's own processes are in its namespace."""
        while self.pids():
            self.signal(signal.SIGKILL)

    def falls_empty(self, seconds=20):
        return eventually(lambda: not self.pids(), seconds)


def two_hosts():
    return hosts_on_a_switch(2)


@contextlib.contextmanager
def hosts_on_a_switch(count):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    switch, *hosts = [Host(f"shardwise-{uuid.uuid4().hex[:8]}", f"10.77.0.{number}") for number in range(count + 1)]
    with contextlib.ExitStack() as stack:
        try:
            for host in (switch, *hosts):
                _ip("netns", "add", host.namespace)
                stack.callback(_ip, "netns", "delete", host.namespace)
                stack.callback(host.kill)
            _ip("-n", switch.namespace, "link", "add", "switch", "up", "type", "bridge")
            for index, host in enumerate(hosts):
                port = "peer", "name", f"port{index}", "netns", switch.namespace
                _ip("link", "add", "link0", "netns", host.namespace, "type", "veth", *port)
                _ip("-n", switch.namespace, "link", "set", f"port{index}", "master", "switch", "up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr.strip()}")
        for host in hosts:
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "link0")
            _ip("-n", host.namespace, "link", "set", "lo", "up")
            host.set_link("up")
            assert "default" not in _ip("-n", host.namespace, "route")
        yield hosts
