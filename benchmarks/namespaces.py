"""Hosts on this machine: network namespaces on a switch, with a core each and no route out. It needs root."""

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_TORCHRUN, _RAY = ([sys.executable, "-m", module] for module in ("torch.distributed.run", "ray.scripts.scripts"))
CORES = sorted(os.sched_getaffinity(0))
_CLONE_NEWNET = 0x40000000


class Link(NamedTuple):
    rate: str  # as tc spells it
    round_trip_us: float  # that is added
    burst: int  # the bytes that pass at once after a pause. With few, the timers' cost lowers the rate.


@dataclass
class Host:
    namespace: str
    address: str
    core: int
    variables: dict = field(default_factory=dict)

    def command(self, *words):
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        return _strings("ip", "netns", "exec", self.namespace, "taskset", "-c", self.core, "env", *variables, *words)

    def call(self, function):
        """The sockets that it opens belong to this host."""

        def inside():
            with Path("/run/netns", self.namespace).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()


def built(name, workspace, *flags):
    source, target = Path(__file__).with_name("network") / f"{name}.cpp", workspace / name
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        _run("c++", "-O2", "-U_FORTIFY_SOURCE", *flags, source, "-o", target)
    return target


@contextlib.contextmanager
def network(count, link, workspace):
    """Without a link, nothing is shaped or delayed. If there are too few cores, hosts share them."""
    switch = f"shardwise-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}", CORES[index % len(CORES)]) for index in range(count)]
    with contextlib.ExitStack() as stack:
        for namespace in [switch, *(host.namespace for host in hosts)]:
            _run("ip", "netns", "add", namespace)
            stack.callback(_remove, namespace)
        _run("ip", "-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for index, host in enumerate(hosts):
            ip, port = ("ip", "-n", host.namespace), f"port{index}"
            _run(*ip, "link", "add", "link0", "type", "veth", "peer", "name", port, "netns", switch)
            _run("ip", "-n", switch, "link", "set", port, "master", "switch", "up")
            _run(*ip, "address", "add", f"{host.address}/24", "dev", "link0")
            for interface in ("lo", "link0"):
                _run(*ip, "link", "set", interface, "up")
            host.variables["GLOO_SOCKET_IFNAME"] = "link0"
            if link:
                bucket = ["tbf", "rate", link.rate, "burst", link.burst, "latency", "50ms"]
                _run("tc", "-n", host.namespace, "qdisc", "add", "dev", "link0", "root", *bucket)
                delay = built("delay", workspace, "-shared", "-fPIC")
                host.variables |= {"LD_PRELOAD": delay, "LINK_DELAY_NS": round(500 * link.round_trip_us)}
        yield hosts


@contextlib.contextmanager
def in_background(command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def torchrun(hosts, *program):
    """Starts a Python program on the other hosts, and gives the command for the first."""
    meeting = ["--nnodes", len(hosts), "--master-addr", hosts[0].address, "--master-port", 29500]
    secret = f"SHARDWISE_CLUSTER_SECRET={secrets.token_hex()}"
    first, *others = (
        host.command(secret, *_TORCHRUN, *meeting, "--node-rank", index, *program) for index, host in enumerate(hosts)
    )
    with contextlib.ExitStack() as stack:
        for command in others:
            stack.enter_context(in_background(command))
        yield first


@contextlib.contextmanager
def ray(hosts, *program):
    """Starts a node on each host, and gives the command that runs a Python program on the first."""
    head = f"{hosts[0].address}:6379"
    sizes = ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=80000000"]
    # Ray's sockets need a short path. The empty file and the stated sizes keep it from asking a cloud for metadata.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = [f"HOME={home}", f"RAY_TMPDIR={home}", "RAY_USAGE_STATS_ENABLED=0"]
        _run(*hosts[0].command(*variables, *_RAY, "get-auth-token", "--generate"))
        for host in hosts:
            role = ["--head", "--port=6379", "--include-dashboard=false"] if host is hosts[0] else ["--address", head]
            _run(*host.command(*variables, *_RAY, "start", *role, "--node-ip-address", host.address, *sizes))
        yield hosts[0].command(*variables, f"RAY_ADDRESS={head}", sys.executable, *program)


def _strings(*words):
    return list(map(str, words))


def _run(*words):
    return subprocess.run(_strings(*words), check=True, stdout=subprocess.PIPE, text=True).stdout


def _remove(namespace):
    """With its processes, all of which were started from here."""
    while pids := _run("ip", "netns", "pids", namespace).split():
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
    _run("ip", "netns", "delete", namespace)
