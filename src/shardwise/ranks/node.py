"""Reaching another host. An agent there runs functions for the caller, each on a connection of its own."""

import contextlib
import hashlib
import hmac
import json
import platform
import queue
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

from shardwise import native
from shardwise.errors import HostLost, InvalidArgument, ShardwiseError
from shardwise.ranks.channel import Channel, listen
from shardwise.ranks.member import Raised

T = TypeVar("T")
_KEY_BYTES = 32
_GREETING_SECONDS = 10
FIRST_CALL_SECONDS = 600  # the caller may be waiting for other hosts


def versions() -> dict[str, str]:
    """What the hosts must agree in. Builds from different commits may have one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    build = digest.hexdigest()[:8] + ("" if native.is_built() else ", without the native module")
    return {
        "shardwise": f"{version('shardwise')} (build {build})",
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{name: version(name).partition("+")[0] for name in ("torch", "transformers")},
    }


def own_address(towards: str) -> str:
    """That of the interface which leads there. Nothing is sent."""
    family, *_, target = socket.getaddrinfo(towards, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _watched(connection: socket.socket, timeout: float) -> Channel:
    """The kernels ask after each other, so a cut link fails well within `timeout`, and a busy process does not."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(500 * timeout + 1, 2**31 - 1)))
    return Channel(connection)


class Agent:
    """It serves only those who show its key, which travels through Ray or torchrun."""

    def __init__(self, address: str, timeout: float) -> None:
        self._listener, self._key, self._timeout = listen(address), secrets.token_bytes(_KEY_BYTES), timeout
        self._lifelines: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        threading.Thread(target=self._accept, name="shardwise", daemon=True).start()

    def introduction(self) -> str:
        """JSON, which any version can read."""
        address, port = self._listener.getsockname()[:2]
        place = {"name": socket.gethostname(), "address": address, "port": port, "key": self._key.hex()}
        return json.dumps(place | {"versions": versions()})

    def serve(self) -> bool:
        """Until the caller is gone. Returns whether it said goodbye."""
        try:
            return bool(self._lifelines.get(timeout=FIRST_CALL_SECONDS).receive())
        except (EOFError, queue.Empty):
            return False

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._attend, args=(connection,), name="shardwise", daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError), connection:
            connection.settimeout(_GREETING_SECONDS)
            if not hmac.compare_digest(connection.recv(_KEY_BYTES, socket.MSG_WAITALL), self._key):
                return
            channel = _watched(connection.dup(), self._timeout)
            if (job := channel.receive()) is None:
                self._lifelines.put(channel)
                return
            with contextlib.closing(channel):
                try:
                    job(channel)
                except Exception as error:
                    channel.send(Raised.of(error))


class Node:
    """An agent, as the caller sees it. The agent lasts until `leave`, or until this process ends."""

    def __init__(self, introduction: str, timeout: float) -> None:
        place = json.loads(introduction)
        self.address: str = place["address"]
        self.name = f"{place['name']} ({self.address})"
        self._port, self._key, self._timeout = place["port"], bytes.fromhex(place["key"]), timeout
        self._versions = place["versions"]
        self._lifeline = self.connect(None)

    def check_versions(self, own: dict[str, str]) -> None:
        for name, ours in own.items():
            if (theirs := self._versions.get(name)) != ours:
                raise ShardwiseError(
                    f"The host {self.name} has {name} {theirs}, and this one has {ours}. Install the same on each."
                )

    def connect(self, job: Callable[[Channel], object] | None) -> Channel:
        """The agent calls `job` with the other end."""
        try:
            connection = socket.create_connection((self.address, self._port), self._timeout / 2)
            connection.sendall(self._key)
            (channel := _watched(connection, self._timeout)).send(job)
        except OSError as error:
            raise HostLost(f"The host {self.name} cannot be reached at port {self._port}: {error}.") from error
        return channel

    def start(self, function: Callable[..., T], *arguments: Any) -> "Answer[T]":
        return Answer(self, self.connect(_Call(function, arguments)))

    def answer_on(self, channel: Channel) -> Any:
        try:
            answer = channel.receive()
        except EOFError:
            raise HostLost(f"The host {self.name} was lost while the model was starting.") from None
        if isinstance(answer, Raised):
            kind = InvalidArgument if isinstance(answer.error, InvalidArgument) else ShardwiseError
            raise kind(f"On the host {self.name}: {answer.error}")
        return answer

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.send("goodbye")
        self._lifeline.close()


@dataclass(frozen=True)
class _Call:
    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def __call__(self, channel: Channel) -> None:
        channel.send(self.function(*self.arguments))


@dataclass(frozen=True)
class Answer(Generic[T]):
    node: Node
    channel: Channel

    def wait(self) -> T:
        with contextlib.closing(self.channel):
            answer: T = self.node.answer_on(self.channel)
        return answer
