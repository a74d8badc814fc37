"""Collectives of ranks on several hosts. Each host's first rank speaks for the others."""

import pickle
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise import native
from shardwise.distributed.channel import Channel, why_lost
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.links import Links
from shardwise.errors import RankFailed


def across_hosts(
    links: Links,
    purpose: str,
    speakers: Sequence[int],
    local: ProcessGroup | None,
    heartbeat: NDArray[np.uint64],
    wait_style: Any,
) -> ProcessGroup:
    """`speakers` has each host's first rank, and `local` this host's ranks, unless that is one.

    `wait_style` is None without the native module.
    """
    others = [each for each in speakers if each != links.rank] if links.rank in speakers else []
    connections = {other: links.between(purpose, other) for other in others}
    if wait_style is None:
        return PlainNetworkGroup(local, links.rank, speakers, connections, heartbeat)
    hosts = [(each, connections[each].fileno() if each in connections else -1) for each in speakers]
    group: ProcessGroup = native.module().NetworkGroup(
        local, links.rank, hosts, heartbeat, wait_style, native.instruction_set(), links.timeout
    )
    for connection in connections.values():
        connection.close()
    return group


class PlainNetworkGroup:
    """The native NetworkGroup's twin, for an install without a compiler. Hosts talk in pairs, one after another."""

    def __init__(
        self,
        local: ProcessGroup | None,
        rank: int,
        speakers: Sequence[int],
        connections: Mapping[int, socket.socket],
        heartbeat: NDArray[np.uint64],
    ) -> None:
        """The heartbeat counts phases, which are the same on every rank."""
        self._local, self._rank, self._heartbeat = local, rank, heartbeat
        self._speakers = speakers if rank in speakers else []
        self._channels = {other: Channel(connection) for other, connection in connections.items()}
        self.seconds = 0.0

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        with self._phase():
            if self._local:
                self._local.all_reduce(values)
        with self._phase():
            values[...] = reduce(np.add, self._exchange(values)) if self._speakers else 0
        with self._phase():
            if self._local:
                self._local.all_reduce(values)

    def all_gather(self, message: bytes, /) -> list[bytes]:
        with self._phase():
            own = self._local.all_gather(message) if self._local else [message]
        with self._phase():
            messages = [each for host in self._exchange(own) for each in host]
        with self._phase():
            return pickle.loads(self._local.broadcast(pickle.dumps(messages))) if self._local else messages

    def broadcast(self, message: bytes, /) -> bytes:
        return self.all_gather(message if self._speakers[:1] and self._speakers[0] == self._rank else b"")[0]

    def _exchange(self, own: Any) -> list[Any]:
        return [own if other == self._rank else self._swap(own, other) for other in self._speakers]

    def _swap(self, own: Any, other: int) -> Any:
        channel = self._channels[other]
        try:
            if self._rank < other:
                channel.send(own)
                return channel.receive()
            theirs = channel.receive()
            channel.send(own)
        except (OSError, EOFError) as error:
            raise RankFailed(other, f"was lost to rank {self._rank}: {why_lost(error)}.") from error
        return theirs

    @contextmanager
    def _phase(self) -> Iterator[None]:
        self._heartbeat += 1
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started
