"""Messages between two processes: length-prefixed pickles on a socket that only they hold."""

import contextlib
import pickle
import socket
from typing import Any

LOOPBACK = "127.0.0.1"


def listen(address: str) -> socket.socket:
    """On any free port of this one address."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


def pickled(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever default timeout the program has set
        self._connection = connection

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: object) -> None:
        self.send_pickled(pickled(message))

    def send_pickled(self, payload: bytes) -> None:
        self._connection.sendall(len(payload).to_bytes(8, "little") + payload)

    def receive(self) -> Any:
        """Raises EOFError once the other end is gone."""
        return pickle.loads(self._read(int.from_bytes(self._read(8), "little")))

    def stop_sending(self) -> None:
        """The other end then reads EOF, and may still answer."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def shut_down(self) -> None:
        """Ends both directions, also where a forked process holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            try:
                got = self._connection.recv_into(unfilled)
            except OSError as error:  # a reset, or between hosts a timeout
                raise EOFError from error
            if not got:
                raise EOFError
            unfilled = unfilled[got:]
        return data
