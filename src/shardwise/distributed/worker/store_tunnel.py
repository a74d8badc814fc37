"""torch's store trusts whoever connects, so it listens on loopback. Other hosts reach it through the job's links."""

import contextlib
import socket
import threading
from collections.abc import Callable

from shardwise.distributed.channel import LOOPBACK, listen
from shardwise.distributed.links import Links

_LABEL = "store"


def serve_store(links: Links, port: int) -> None:
    """On rank 0."""
    _forward(lambda: links.accept(_LABEL), lambda: socket.create_connection((LOOPBACK, port)))


def reach_store(links: Links) -> int:
    """A port on this host's loopback that leads to it."""
    listener = listen(LOOPBACK)
    _forward(lambda: listener.accept()[0], lambda: links.connect(_LABEL, 0))
    return int(listener.getsockname()[1])


def _forward(accept: Callable[[], socket.socket], connect: Callable[[], socket.socket]) -> None:
    def serve() -> None:
        while True:
            near, far = accept(), connect()
            for ends in [(near, far), (far, near)]:
                threading.Thread(target=_copy, args=ends, name="shardwise", daemon=True).start()

    threading.Thread(target=serve, name="shardwise", daemon=True).start()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
