"""Measuring the link between two hosts. One listens for a moment, and the other sends it zeros."""

import contextlib
import queue
import socket
import threading
import time
from statistics import median
from typing import NamedTuple

from shardwise.distributed.channel import listen
from shardwise.distributed.handshake import Gate, new_key, prove
from shardwise.distributed.links import chosen_address
from shardwise.errors import explained

_PATIENCE_SECONDS = 30
_PINGS = 21
_FIRST_BYTES, _MOST_BYTES = 1 << 16, 1 << 25
_SENDING_SECONDS = 0.02  # long enough that the link's rate decides, and not its buffers
_ANSWER = b"!"  # ends a message, and answers it


class Link(NamedTuple):
    bandwidth: float  # bytes a second, in one direction
    latency: float  # seconds for a small message, one way


class Echo(NamedTuple):
    address: str
    port: int
    key: bytes


def open_echo(address: str) -> Echo:
    """It answers the first client that has the key, and then closes. It is on the ranks' interface."""
    address = chosen_address() or address
    listener, key = listen(address), new_key()
    threading.Thread(target=_echo, args=(listener, key), name="shardwise", daemon=True).start()
    return Echo(address, listener.getsockname()[1], key)


def measure_link(echo: Echo) -> Link:
    with (
        explained(f"The link to port {echo.port} of {echo.address} failed"),
        socket.create_connection(echo[:2], _PATIENCE_SECONDS) as connection,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        prove(connection, echo.key)
        round_trip, size = median(_round_trip(connection, 0) for _ in range(_PINGS)), _FIRST_BYTES
        while _round_trip(connection, size) < round_trip + _SENDING_SECONDS and size < _MOST_BYTES:
            size *= 2
        seconds = min(_round_trip(connection, size) for _ in range(2))
    return Link(size / max(seconds - round_trip, seconds / 2), round_trip / 2)


def _round_trip(connection: socket.socket, size: int) -> float:
    message = bytes(size) + _ANSWER
    started = time.perf_counter()
    connection.sendall(message)
    if not connection.recv(1):
        raise ConnectionError("the other host closed the connection")
    return time.perf_counter() - started


def _echo(listener: socket.socket, key: bytes) -> None:
    admitted = queue.SimpleQueue[socket.socket]()
    with contextlib.closing(Gate(listener, key, admitted.put)):
        try:
            connection = admitted.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:
            return
    with contextlib.suppress(OSError), connection:
        connection.settimeout(_PATIENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        buffer = bytearray(1 << 20)
        while count := connection.recv_into(buffer):
            if buffer[count - 1]:
                connection.sendall(_ANSWER)
