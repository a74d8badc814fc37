"""Reaching another host. An agent there runs functions for the caller, each on a connection of its own."""

import contextlib
import hashlib
import json
import os
import platform
import queue
import select
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from shardwise import native
from shardwise.distributed.caller.pool import LEAST_LOAD_TIMEOUT, POLL_SECONDS
from shardwise.distributed.channel import Channel, listen, why_lost
from shardwise.distributed.handshake import Gate, new_key, prove
from shardwise.distributed.worker.process import Raised
from shardwise.errors import HostLost, InvalidArgument, ShardwiseError
from shardwise.threads import in_background

T = TypeVar("T")
_AT_WORK: Any = ...  # an agent sends it every second, since a download may rightly take hours


def installed_versions() -> dict[str, str]:
    """What a new rank would run. Builds from different commits may have one version number."""
    from importlib.metadata import version  # late, since every start imports this module

    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return {
        "shardwise": f"{version('shardwise')} (build {digest.hexdigest()[:8]})",
        "shardwise's native build": native.sources_digest(),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "NumPy": version("numpy").partition(".")[0],
        **{name: version(name).partition("+")[0] for name in ("torch", "transformers")},
    }


running_versions = cache(installed_versions)  # files may be replaced under a process that lasts


def _watch(connection: socket.socket, timeout: float) -> None:
    """The kernels ask after each other, so a cut link fails well within `timeout`, and a busy process does not."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(500 * timeout + 1, 2**31 - 1)))


class Agent:
    """It serves only those who have its key, which travels through Ray or torchrun."""

    def __init__(self, address: str) -> None:
        self._listener, self._key = listen(address), new_key()
        self._lifelines: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        Gate(self._listener, self._key, self._attend)

    def introduction(self) -> str:
        """JSON, which any version can read."""
        address, port = self._listener.getsockname()[:2]
        place = {"name": socket.gethostname(), "address": address, "port": port, "key": self._key.hex()}
        return json.dumps(place | {"versions": running_versions()})

    def serve(self, may_come: Callable[[], bool]) -> bool:
        """Until the caller is gone, or can no longer come. Returns whether it said goodbye."""
        while self._lifelines.empty():
            if not may_come():
                return False
            time.sleep(POLL_SECONDS)
        try:
            return bool(self._lifelines.get().receive())
        except EOFError:
            return False

    def _attend(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError), connection:
            channel = Channel(connection.dup())
            _watch(connection, channel.receive())
            if (job := channel.receive()) is None:
                self._lifelines.put(channel)
                return
            with contextlib.closing(channel):
                try:
                    job(channel)
                except Exception as error:
                    channel.send(Raised.of(error))


class AgentClient:
    """An agent, as the caller sees it. The agent lasts until `leave`, or until this process ends."""

    def __init__(self, introduction: str, timeout: float) -> None:
        place = json.loads(introduction)
        self.address: str = place["address"]
        self.name = f"{place['name']} ({self.address})"
        self._port, self._key, self._versions = place["port"], bytes.fromhex(place["key"]), place["versions"]
        self.timeout, self._owner = timeout, os.getpid()
        self._lifeline = self.connect(None)

    def check_versions(self) -> None:
        """The agent's own first, since another version might not understand a call."""
        self._compare(self._versions)
        self._compare(self.start(installed_versions).result())

    def _compare(self, theirs: dict[str, str]) -> None:
        for name, ours in running_versions().items():
            if theirs.get(name) != ours:
                raise ShardwiseError(
                    f"The host {self.name} has {name} {theirs.get(name)}, and this program runs {ours}. "
                    "Install the same on each host, and then start again."
                )

    def connect(self, job: Callable[[Channel], object] | None) -> Channel:
        """The agent calls `job` with the other end."""
        try:
            connection = socket.create_connection((self.address, self._port), self.timeout / 2)
            _watch(connection, self.timeout)
            connection.settimeout(min(max(self.timeout, LEAST_LOAD_TIMEOUT), 3600))  # it may be busy importing
            prove(connection, self._key)
            (channel := Channel(connection)).send(self.timeout)
            channel.send(job)
        except OSError as error:
            raise HostLost(f"The host {self.name} cannot be reached at port {self._port}: {error}.") from error
        return channel

    def start(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """A thread takes the answer at once: the kernel would count one that lay unread as a cut link."""
        channel = self.connect(partial(_call, function, arguments))

        def receive() -> Any:
            with contextlib.closing(channel):
                return self.answer_on(channel)

        return in_background(receive)

    def answer_on(self, channel: Channel) -> Any:
        answer, seconds, poller = _AT_WORK, max(self.timeout, LEAST_LOAD_TIMEOUT), select.poll()
        poller.register(channel, select.POLLIN)
        while answer is _AT_WORK:
            if not poller.poll(min(1000 * seconds, 2**31 - 1)):
                raise HostLost(f"The host {self.name} is stuck: it gave no answer in {seconds:g} seconds.")
            try:
                answer = channel.receive()
            except EOFError as error:
                lost = f"The host {self.name} was lost while the model was starting"
                raise HostLost(f"{lost}: {why_lost(error)}.") from None
        if isinstance(answer, Raised):
            kind = InvalidArgument if isinstance(answer.error, InvalidArgument) else ShardwiseError
            raise kind(f"On the host {self.name}: {answer.error}")
        return answer

    def leave(self) -> None:
        if os.getpid() != self._owner:  # a fork, at its exit
            return
        with contextlib.suppress(OSError):
            self._lifeline.send("goodbye")
        self._lifeline.close()


def _call(function: Callable[..., object], arguments: tuple[Any, ...], channel: Channel) -> None:
    outcome = in_background(function, *arguments)
    while not wait([outcome], 1).done:
        channel.send(_AT_WORK)
    error = outcome.exception()
    channel.send(outcome.result() if error is None else Raised.of(error))
