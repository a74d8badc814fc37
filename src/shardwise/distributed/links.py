"""TCP connections between the ranks of a job. Each has passed the handshake before anything else is read from it."""

import contextlib
import fcntl
import os
import queue
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardwise.distributed.channel import Channel
from shardwise.distributed.handshake import Gate, prove
from shardwise.errors import HostLost, explained

_SIOCGIFADDR = 0x8915
_KEEPALIVE_PROBES = 100


@dataclass(frozen=True)
class Peers:
    key: bytes = field(repr=False)
    addresses: Sequence[tuple[str, int]]  # at which each rank listens
    timeout: float  # for which a host may be out of reach


class Links:
    def __init__(self, listener: socket.socket, rank: int, peers: Peers) -> None:
        self.rank, self.addresses, self.timeout, self._key = rank, peers.addresses, peers.timeout, peers.key
        self._arrived: dict[str, queue.SimpleQueue[socket.socket]] = {}
        Gate(listener, peers.key, self._admit)

    def between(self, purpose: str, other: int) -> socket.socket:
        """Both ranks make the call. The later rank connects, and need not wait for the earlier one to call."""
        label = f"{purpose} with {max(self.rank, other)}"
        return self.connect(label, other) if other < self.rank else self.accept(label)

    def accept(self, label: str) -> socket.socket:
        return self._queue(label).get()

    def connect(self, label: str, other: int) -> socket.socket:
        address, port = self.addresses[other]
        try:
            connection = socket.create_connection((address, port), min(self.timeout / 2, 3600))
            self._tune(connection)  # the other rank may still be starting, so only a lost host ends the wait
            prove(connection, self._key)
            Channel(connection).send(label)
        except OSError as error:
            raise HostLost(
                f"Rank {self.rank} cannot reach rank {other} at {address}, port {port}: {error}. "
                "Every host must be able to connect to every other."
            ) from error
        return connection

    def _admit(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._tune(connection)
            self._queue(Channel(connection).receive()).put(connection)

    def _queue(self, label: str) -> queue.SimpleQueue[socket.socket]:
        return self._arrived.setdefault(label, queue.SimpleQueue())

    def _tune(self, connection: socket.socket) -> None:
        """Keep-alive probes show a cut link while nothing is being sent."""
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            seconds = int(min(self.timeout / _KEEPALIVE_PROBES, 3600)) + 1
            probes = max(2, min(int(min(self.timeout, 1e9) / seconds), _KEEPALIVE_PROBES))
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                connection.setsockopt(socket.IPPROTO_TCP, option, seconds)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)


def own_address(towards: str) -> str:
    """That of the interface which leads there. Nothing is sent."""
    family, *_, target = socket.getaddrinfo(towards, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def chosen_address() -> str | None:
    """The IPv4 address of the interface that the user has named for the ranks' traffic, if there is one."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not name or sys.platform != "linux":
        return None
    # Another interface would take the traffic out of a VPN whose own is down.
    with explained(f"GLOO_SOCKET_IFNAME is {name!r}, which is no network interface of this host"):
        socket.if_nametoindex(name)
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24])
    return None
