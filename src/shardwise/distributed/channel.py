"""Messages between two processes: pickles on a socket that only they hold.

Each follows its length and two checksums, since that of TCP has only 16 bits.
"""

import contextlib
import pickle
import socket
import struct
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

LOOPBACK = "127.0.0.1"
_HEADER = struct.Struct("<QQQ")  # the length, its own checksum so that it can be trusted, and that of the pickle


class DamagedMessage(EOFError):
    """Where the next one starts is unknown, so the connection is over."""


def why_lost(error: Exception) -> str:
    """For a message about the other end."""
    if isinstance(error, DamagedMessage):
        return "a message from it arrived damaged. Check the network's hardware"
    return "it has stopped, or the link to it is cut"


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
        self._connection.sendall(
            _HEADER.pack(len(payload), _length_checksum(len(payload)), checksum(payload)) + payload
        )

    def receive(self) -> Any:
        """Raises EOFError once the other end is gone."""
        length, of_length, of_payload = _HEADER.unpack(self._read(_HEADER.size))
        if of_length != _length_checksum(length) or of_payload != checksum(payload := self._read(length)):
            self.shut_down()
            raise DamagedMessage("A message from another process arrived damaged.")
        return pickle.loads(payload)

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


def _length_checksum(length: int) -> int:
    return checksum(length.to_bytes(8, "little"))
