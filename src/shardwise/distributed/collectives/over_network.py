"""The groups of a program that torchrun or the like has started. They use our own links where those beat gloo."""

import contextlib
import ipaddress
import json
import os
import socket
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardwise import native
from shardwise.distributed.channel import LOOPBACK, listen
from shardwise.distributed.collectives.gloo import GlooGroup, distributed
from shardwise.distributed.collectives.multi_host import across_hosts
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.collectives.subgroups import Teams, torch_group
from shardwise.distributed.handshake import new_key
from shardwise.distributed.links import Links, Peers, chosen_address, own_address

_TIMEOUT = 120  # for a cut link. A busy rank may take any time.
# Every rank sends to every other, so a host's link carries a tensor once for each of its ranks. In gloo's ring it
# carries it about twice, which is faster once the extra bytes take longer than gloo's latency.
_MOST_BYTES_PER_HOST = 128 << 10


def open_links(group: ProcessGroup) -> Links:
    """Between all the ranks of a program. Nothing that `group` carries for this is unpickled."""
    name, address = socket.gethostname(), chosen_address() or _towards_master()
    is_one_host = len(set(group.all_gather(f"{name} {address}".encode()))) == 1
    listener = listen(LOOPBACK if is_one_host else address or own_address(name))
    addresses = [tuple(json.loads(each)) for each in group.all_gather(json.dumps(listener.getsockname()[:2]).encode())]
    return Links(listener, distributed.get_rank(), Peers(group.broadcast(new_key()), addresses, _TIMEOUT))


def _towards_master() -> str | None:
    """None if that is loopback, as it may be on the first of several hosts."""
    with contextlib.suppress(KeyError, OSError):
        if not ipaddress.ip_address(address := own_address(os.environ["MASTER_ADDR"])).is_loopback:
            return address
    return None


class OverNetwork:
    """Ranks of one host talk over loopback. Unlike shared memory, that raises when one of them has left."""

    def __init__(self) -> None:
        gloo = GlooGroup(distributed.new_group(backend="gloo"), np.zeros(1, np.uint64))
        self.links, self._opened = open_links(gloo), 0
        is_built = all(gloo.all_gather(b"!" * native.is_built()))
        self._wait_style = native.wait_style(spin=False) if is_built else None

    def open(self, teams: Teams, heartbeat: NDArray[np.uint64] | None = None) -> ProcessGroup:
        heartbeat = np.zeros(1, np.uint64) if heartbeat is None else heartbeat
        team = next(each for each in teams if self.links.rank in each)
        self._opened += 1
        ours = across_hosts(self.links, f"group {self._opened}", team, None, heartbeat, self._wait_style)
        crowding = max(map(self._most_ranks_behind_a_link, teams))
        if self._wait_style and crowding == 1:
            return ours
        most_bytes = _MOST_BYTES_PER_HOST // crowding if self._wait_style else 0
        return _LargeSumsOverGloo(ours, GlooGroup(torch_group(teams, "gloo"), heartbeat), most_bytes)

    def _most_ranks_behind_a_link(self, team: Sequence[int]) -> int:
        by_host = Counter(self.links.addresses[rank][0] for rank in team)
        return max(by_host.values()) if len(by_host) > 1 else 1


class _LargeSumsOverGloo:
    def __init__(self, ours: ProcessGroup, gloo: ProcessGroup, most_bytes: int) -> None:
        self._ours, self._gloo, self._most_bytes = ours, gloo, most_bytes

    @property
    def seconds(self) -> float:
        return self._ours.seconds + self._gloo.seconds

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        (self._gloo if values.nbytes > self._most_bytes else self._ours).all_reduce(values)

    def all_gather(self, message: bytes, /) -> list[bytes]:
        return self._ours.all_gather(message)

    def broadcast(self, message: bytes, /) -> bytes:
        return self._ours.broadcast(message)
