"""How the two ends of a connection prove that they have a job's key, without sending it."""

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

SECRET_VARIABLE = "SHARDWISE_CLUSTER_SECRET"
_BYTES = 32  # of a key, a challenge and a proof
_GREETING_SECONDS, _CROWDED_SECONDS = 30, 2  # the second while others wait for a place
_MOST_UNPROVEN = 256  # so that strangers cannot use up the process's descriptors


def new_key() -> bytes:
    return secrets.token_bytes(_BYTES)


def prove(connection: socket.socket, key: bytes) -> None:
    """For the end that has connected. It raises OSError unless the other end has the key too."""
    theirs, ours = _read(connection), new_key()
    meeting = connection.getpeername(), theirs, ours
    connection.sendall(ours + _proof(key, b"client", *meeting))
    if not hmac.compare_digest(_read(connection), _proof(key, b"server", *meeting)):
        raise ConnectionError("what listens there does not belong to this job")


@dataclass
class _Greeting:
    started: float = field(default_factory=time.monotonic)
    challenge: bytes = field(default_factory=new_key)
    answer: bytes = b""


class Gate:
    """Hands each connection that proves itself to `admit`, on a thread of its own, and drops all others."""

    def __init__(self, listener: socket.socket, key: bytes, admit: Callable[[socket.socket], None]) -> None:
        self._listener, self._key, self._admit = listener, key, admit
        self._unproven: dict[socket.socket, _Greeting] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        self._closer, self._closing = socket.socketpair()  # closing a listener would not wake the thread
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(self._closing, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="shardwise", daemon=True).start()

    def close(self) -> None:
        """Stops listening. The connections that it has admitted stay open."""
        self._closer.close()

    def _serve(self) -> None:
        while True:
            ready = {key.fileobj for key, _ in self._selector.select(1 if self._unproven else None)}
            if self._closing in ready:
                break
            for connection, greeting in list(self._unproven.items()):
                if connection in ready:
                    self._hear(connection, greeting)
                elif time.monotonic() > greeting.started + _GREETING_SECONDS:
                    self._forget(connection).close()
            if self._listener in ready:
                self._greet()
        self._selector.close()
        for each in (self._listener, self._closing, *self._unproven):
            each.close()

    def _greet(self) -> None:
        if len(self._unproven) >= _MOST_UNPROVEN:
            oldest, greeting = next(iter(self._unproven.items()))
            if time.monotonic() < greeting.started + _CROWDED_SECONDS:  # it may be one of a large job's ranks
                return time.sleep(0.01)
            self._forget(oldest).close()
        try:
            connection, _ = self._listener.accept()
        except OSError:  # it has gone already, or there is no descriptor for it yet
            return time.sleep(0.01)
        connection.setblocking(False)
        self._unproven[connection] = greeting = _Greeting()
        self._selector.register(connection, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # reading will show it
            connection.sendall(greeting.challenge)

    def _hear(self, connection: socket.socket, greeting: _Greeting) -> None:
        with contextlib.suppress(OSError):
            greeting.answer += (more := connection.recv(2 * _BYTES - len(greeting.answer)))
            if more and len(greeting.answer) < 2 * _BYTES:
                return
            meeting = connection.getsockname(), greeting.challenge, greeting.answer[:_BYTES]
            if hmac.compare_digest(greeting.answer[_BYTES:], _proof(self._key, b"client", *meeting)):
                connection.sendall(_proof(self._key, b"server", *meeting))
                self._forget(connection).setblocking(True)
                threading.Thread(target=self._admit, args=(connection,), name="shardwise", daemon=True).start()
                return
        self._forget(connection).close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._unproven[connection]
        self._selector.unregister(connection)
        return connection


def _proof(key: bytes, role: bytes, server: tuple[str, int], server_challenge: bytes, client_challenge: bytes) -> bytes:
    """It holds only for that server's address and port, so a listener elsewhere cannot pass it on."""
    # The key has crossed the network on its way here. The user's secret never does.
    own = hmac.digest(os.fsencode(os.environ.get(SECRET_VARIABLE, "")), key, "sha256")
    place = f"{server[0].partition('%')[0]} {server[1]}".encode()
    return hmac.digest(own, role + server_challenge + client_challenge + place, "sha256")


def _read(connection: socket.socket) -> bytes:
    data = b""
    while len(data) < _BYTES:
        if not (more := connection.recv(_BYTES - len(data))):
            raise ConnectionError(f"it did not accept this job's key ({SECRET_VARIABLE} must be the same on all hosts)")
        data += more
    return data
