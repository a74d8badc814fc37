"""The caller's end of the engine: it submits requests, and routes updates to the threads that wait for them."""

import copy
import itertools
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol, cast

from shardwise.distributed.caller.cluster_pool import ClusterPool
from shardwise.distributed.caller.local_pool import RankPool, Role
from shardwise.distributed.caller.pool import LEAST_LOAD_TIMEOUT, Pool
from shardwise.distributed.host_agent import AgentClient
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.errors import Closed, ShardwiseError
from shardwise.frontend.replica_router import Router
from shardwise.protocol.messages import Cancel, Holding, Load, Query, Request, Submit, Update

Letter = Update | ShardwiseError | None  # None only wakes the reader


class Mailbox(Protocol):
    def put(self, letter: Letter, /) -> None: ...


def update_in(letter: Letter) -> Update | None:
    """Raises the error that the letter has instead."""
    if isinstance(letter, ShardwiseError):
        raise letter
    if letter and letter.error:
        raise letter.error
    return letter


class EngineClient:
    """It takes no locks, so garbage collection may cancel or close from any thread at any time."""

    def __init__(
        self, module: str, setups: Sequence[RankSetup], timeout: float, nodes: Mapping[AgentClient, range] | None = None
    ) -> None:
        self._timeout, self.grid = timeout, setups[0].grid
        self._firsts = [replica.start for replica in self.grid.replicas]
        self._mailboxes: list[dict[int, Mailbox]] = [{} for _ in self._firsts]  # by replica
        # By replica: the requests whose blocks the caller is reading or filling, and the open queries.
        self._holders, self._askers = ([set[int]() for _ in self._firsts] for _ in range(2))
        self._loads = [Load()] * self.grid.dp
        self._router = Router(self.grid.dp)
        self._loading = queue.SimpleQueue[Letter]()
        self._has_job = False
        self.new_id = itertools.count().__next__
        self.default_adapter = 0  # for the requests that name none
        self.setups = setups
        self.ready: dict[int, Ready] = {}
        role = Role(module, uses_nccl=setups[0].route.way != "host", keeps_freed_memory=module == "module_generation")
        self.pool: Pool = ClusterPool(role, self.grid, self, nodes) if nodes else RankPool(role, self.grid, self)
        for rank, setup in enumerate(setups):
            self.pool.send(rank, setup)

    @property
    def latest_load(self) -> Load:
        running, waiting, used, sampled, _ = map(sum, zip(*self._loads, strict=True))
        return Load(running, waiting, used / self.grid.dp, sampled, self._loads[0].collective_seconds)

    def load(self, jobs: Sequence[object]) -> None:
        """One for each rank."""
        self._has_job = True
        for _, ranks in itertools.groupby(range(len(jobs)), lambda rank: id(jobs[rank])):
            alike = list(ranks)
            self.pool.send_to(alike, jobs[alike[0]])

    def tell_replicas(self, message: object) -> None:
        self.pool.send_to(self._firsts, message)

    def wait_until_ready(self, seconds: float) -> bool:
        try:
            self._loading.get(timeout=seconds)
        except queue.Empty:
            return False
        self.check_open()
        return len(self.ready) == self.grid.ranks

    def check_open(self) -> None:
        self.pool.check_open()

    def submit(
        self, requests: list[Request], mailbox: Mailbox, replica: int | None = None, call: int | None = None
    ) -> None:
        routed: dict[int, list[Request]] = {}
        for request in requests:
            chosen = self.replica_for(request) if replica is None else replica
            self._mailboxes[chosen][request.id] = mailbox
            is_default = self.default_adapter and not request.adapter
            routed.setdefault(chosen, []).append(
                replace(request, adapter=self.default_adapter) if is_default else request
            )
        self.check_open()  # after registering, so that a failure in between is not missed
        for chosen, own in routed.items():
            self.pool.send(self._firsts[chosen], Submit(own, call))

    def ask(self, question: object, replica: int = 0) -> list[Any]:
        """Waits for the answer of each of a replica's ranks."""
        mailbox, query = queue.SimpleQueue[Letter](), Query(self.new_id(), question)
        try:
            self._askers[replica].add(query.id)
            self._mailboxes[replica][query.id] = mailbox
            self.check_open()
            self.pool.send(self._firsts[replica], query)
            return cast(Update, update_in(mailbox.get())).answers
        finally:
            self._askers[replica].discard(query.id)
            self.cancel([query.id])

    @contextmanager
    def holding(self, request: Request, replica: int) -> Iterator[Holding]:
        """That of a request for its cache, or for room. Room counts as filled unless the body raises."""
        mailbox = queue.SimpleQueue[Letter]()
        try:
            self.submit([request], mailbox, replica)
            [holding] = cast(Update, update_in(mailbox.get())).answers
            self._holders[replica].add(request.id)
            yield holding
            self.cancel([request.id], are_filled=request.wants == "room")
        finally:
            self._holders[replica].discard(request.id)
            self.cancel([request.id])

    def replica_for(self, request: Request) -> int:
        return self._router.choose(request, list(map(len, self._mailboxes)))

    def cancel(self, ids: Iterable[int], are_filled: bool = False) -> None:
        ids = list(ids)
        for first, mailboxes in zip(self._firsts, self._mailboxes, strict=True):
            if unfinished := [each for each in ids if mailboxes.pop(each, None)]:
                self.pool.send(first, Cancel(unfinished, are_filled))

    @property
    def is_closed(self) -> bool:
        return isinstance(self.pool.error, Closed)

    def on_message(self, rank: int, message: Any) -> None:
        if isinstance(message, Ready):
            self.ready[rank] = message
            self._loading.put(None)
            return
        replica = self._firsts.index(rank)
        if isinstance(message, Load):
            self._loads[replica] = message
            return
        mailboxes = self._mailboxes[replica]
        for update in message:
            find = mailboxes.pop if update.finish_reason or update.error else mailboxes.get
            if mailbox := find(update.id, None):
                mailbox.put(update)

    def on_end(self, error: ShardwiseError) -> None:
        waiting: set[Mailbox] = {self._loading, *(box for each in self._mailboxes for box in each.copy().values())}
        for mailbox in waiting:
            mailbox.put(copy.copy(error))

    def timeout(self, replica: range) -> float | None:
        if self._has_job and any(rank not in self.ready for rank in replica):
            return max(self._timeout, LEAST_LOAD_TIMEOUT)
        index = self._firsts.index(replica.start)
        waits_for_caller = self._holders[index] and not self._askers[index]  # as for its disk
        is_read = any(not getattr(each, "is_paused", False) for each in self._mailboxes[index].copy().values())
        return self._timeout if is_read and not waits_for_caller else None
