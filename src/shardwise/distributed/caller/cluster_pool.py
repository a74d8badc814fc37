"""Ranks on several hosts. Each host's agent keeps a pool of its own, and relays its messages and counters."""

import contextlib
import select
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwise.distributed.caller.local_pool import HostRanks, RankPool, Role
from shardwise.distributed.caller.pool import POLL_SECONDS, Listener, Pool
from shardwise.distributed.channel import Channel, why_lost
from shardwise.distributed.handshake import new_key
from shardwise.distributed.host_agent import AgentClient
from shardwise.distributed.links import Peers
from shardwise.distributed.shared_state import SharedState
from shardwise.errors import RankFailed, ShardwiseError
from shardwise.sharding.grid import Grid

_LEAVING_SECONDS = 5


class _Said(NamedTuple):
    rank: int
    message: Any


class ClusterPool(Pool):
    def __init__(self, role: Role, grid: Grid, listener: Listener, agents: Mapping[AgentClient, range]) -> None:
        self._role, self._agents = role, agents
        self._channels: dict[AgentClient, Channel] = {}
        self._gone: list[threading.Event] = []
        super().__init__(grid, listener)

    def _start(self) -> list[Callable[[], None]]:
        self.shared_state, addresses = SharedState(-1, self._grid.ranks), list[tuple[str, int]]()
        for agent, ranks in self._agents.items():
            part = HostRanks(ranks, agent.address if len(self._agents) > 1 else None)
            self._channels[agent] = agent.connect(partial(_relay, self._role, self._grid, part))
            pids, own = agent.answer_on(self._channels[agent])
            self.pids += pids
            addresses += own
        if addresses:  # a rank that listens takes this message first
            self.send_to_all(Peers(new_key(), addresses, max(agent.timeout for agent in self._agents)))
        self._gone = [threading.Event() for _ in self._agents]
        return [partial(self._receive, *each) for each in zip(self._agents, self._gone, strict=True)]

    def fail(self, rank: int, cause: str) -> None:
        agent = next(agent for agent, ranks in self._agents.items() if rank in ranks)
        super().fail(rank, f"on {agent.name} {cause}")

    def _deliver(self, ranks: Sequence[int], payload: bytes) -> None:
        for agent, own in self._agents.items():
            if wanted := [rank for rank in ranks if rank in own]:
                with contextlib.suppress(OSError):  # its receiver reports the loss
                    self._channels[agent].send((wanted, payload))

    def _receive(self, agent: AgentClient, gone: threading.Event) -> None:
        ranks = self._agents[agent]
        try:
            while not isinstance(message := self._channels[agent].receive(), ShardwiseError):
                if isinstance(message, _Said):
                    self._listener.on_message(*message)
                else:
                    self.shared_state.counters[ranks] = message
        except EOFError as error:
            message = RankFailed(ranks.start, f"was lost: {why_lost(error)}.")
        gone.set()
        if self._ended.is_set():
            return
        if isinstance(message, RankFailed):
            self.fail(*message.args)
        else:
            self._end(message)

    def _kill(self) -> None:
        for channel in self._channels.values():
            channel.stop_sending()

    def _clear_up(self) -> None:
        for gone in self._gone:
            gone.wait(_LEAVING_SECONDS / len(self._gone))
        for channel in self._channels.values():
            channel.shut_down()
            channel.close()


def _relay(role: Role, grid: Grid, part: HostRanks, channel: Channel) -> None:
    """On a host: runs its part of the ranks until the caller's connection ends, however it does."""
    caller = _Caller(channel)
    with caller.sending:  # it expects this answer first
        pool = RankPool(role, grid, caller, part)
        caller.send((pool.pids, pool.addresses))
        caller.has_ranks = True
    poller, reported = select.poll(), np.empty(0, np.uint64)
    poller.register(channel, select.POLLIN)
    with contextlib.closing(pool), contextlib.suppress(EOFError):
        while True:
            if poller.poll(1000 * POLL_SECONDS / 2):
                pool.send_pickled(*channel.receive())
            if not np.array_equal(reported, counters := pool.shared_state.counters[part.ranks]):
                caller.send(reported := counters)


class _Caller:
    """The listener of a host's pool."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self.sending = channel, threading.RLock()
        self.has_ranks = False

    def send(self, message: object) -> None:
        with self.sending, contextlib.suppress(OSError):
            self._channel.send(message)

    def on_message(self, rank: int, message: Any) -> None:
        self.send(_Said(rank, message))

    def on_end(self, error: ShardwiseError) -> None:
        with self.sending:
            if self.has_ranks:  # a pool that fails to start only closes, and the agent reports the cause
                self.send(error)

    def timeout(self, replica: range) -> None:
        """The caller holds the deadline, since only it sees all the counters."""
