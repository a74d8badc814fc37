"""Groups of some of a program's ranks."""

import mmap
import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwise import native
from shardwise.distributed.collectives.gloo import GlooGroup, distributed
from shardwise.distributed.collectives.process_group import ProcessGroup

Teams = Sequence[Sequence[int]]  # every rank is in one, and all have the same size
_HEARTBEAT_BYTES = 128  # a cache line or two for each rank


class Subgroups(Protocol):
    def open(self, teams: Teams) -> ProcessGroup:
        """This rank's team. Every rank makes the call."""


class Single:
    seconds = 0.0

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        """The values are their own sum."""

    def all_gather(self, message: bytes, /) -> list[bytes]:
        return [message]

    def broadcast(self, message: bytes, /) -> bytes:
        return message


class OverGloo:
    def open(self, teams: Teams) -> ProcessGroup:
        return GlooGroup(torch_group(teams, "gloo"), np.zeros(1, np.uint64))


class InSharedMemory:
    """They take new room at the end of the file that the ranks inherited."""

    def __init__(self, descriptor: int, rank: int, world: ProcessGroup, wait_style: Any) -> None:
        self._descriptor, self._rank, self._world, self._wait_style = descriptor, rank, world, wait_style
        self._end = os.fstat(descriptor).st_size
        self._heartbeats: list[tuple[NDArray[np.uint64], int]] = []  # of a team, with our place in it

    def open(self, teams: Teams) -> ProcessGroup:
        kind, size = native.module().SharedGroup, len(teams[0])
        counters = size * _HEARTBEAT_BYTES
        room = _whole_pages(counters + kind.bytes_needed(size))
        index, team = next(each for each in enumerate(teams) if self._rank in each[1])
        start, place = _whole_pages(self._end) + index * room, team.index(self._rank)
        self._end = _whole_pages(self._end) + len(teams) * room
        self._world.all_gather(b"")  # by now, all have noted the file's first size
        if place == 0:
            os.pwrite(self._descriptor, bytes(room), start)
        self._world.all_gather(b"")
        memory = np.frombuffer(mmap.mmap(self._descriptor, room, offset=start), np.uint8)
        heartbeats = memory[:counters].view(np.uint64).reshape(size, -1)[:, 0]
        self._heartbeats.append((heartbeats, place))
        own = heartbeats[place : place + 1]
        group: ProcessGroup = kind(memory[counters:], place, size, own, self._wait_style, native.instruction_set())
        return group

    def is_awaited(self) -> bool:
        return any(heartbeats.max() > heartbeats[place] for heartbeats, place in self._heartbeats)


def torch_group(teams: Teams, backend: str) -> Any:
    return distributed.new_subgroups_by_enumeration(list(map(list, teams)), backend=backend)[0]


def _whole_pages(size: int) -> int:
    return size + -size % mmap.ALLOCATIONGRANULARITY
