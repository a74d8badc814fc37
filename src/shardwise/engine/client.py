"""The caller's end of the engine: it submits requests, and routes updates to the threads that wait for them."""

import copy
import itertools
import queue
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from shardwise.engine.messages import Cancel, Load, Query, Ready, Request, Setup, Update
from shardwise.errors import Closed, ShardwiseError
from shardwise.ranks.pool import LEAST_LOAD_TIMEOUT, RankPool, Role

Letter = Update | ShardwiseError | None  # None only wakes the reader


class Mailbox(Protocol):
    def put(self, letter: Letter, /) -> None: ...


class Client:
    """It takes no locks, so garbage collection may cancel or close from any thread at any time."""

    def __init__(self, role: str, setups: Sequence[Setup], timeout: float) -> None:
        self._timeout, self._ranks = timeout, len(setups)
        self._mailboxes: dict[int, Mailbox] = {}
        self._loading = queue.SimpleQueue[Letter]()
        self._has_job = False
        self._error: ShardwiseError | None = None
        self.new_id = itertools.count().__next__
        self.setups = setups
        self.latest_load = Load()
        self.ready: dict[int, Ready] = {}
        self.pool = RankPool(Role(role, links_gpus=setups[0].route.way != "host"), self._ranks, listener=self)
        for rank, setup in enumerate(setups):
            self.pool.send(rank, setup)

    def load(self, job: object) -> None:
        self._has_job = True
        self.pool.send_to_all(job)

    def wait_until_ready(self, seconds: float) -> bool:
        try:
            self._loading.get(timeout=seconds)
        except queue.Empty:
            return False
        self.check_open()
        return len(self.ready) == self._ranks

    def check_open(self) -> None:
        self.pool.check_owner()
        if self._error:
            raise copy.copy(self._error)  # the original would keep the traceback, and so the model, alive

    def submit(self, requests: list[Request], mailbox: Mailbox) -> None:
        self._mailboxes.update((request.id, mailbox) for request in requests)
        self.check_open()  # after registering, so that a failure in between is not missed
        self.pool.send(0, requests)

    def ask(self, query: Query, mailbox: Mailbox) -> None:
        self._mailboxes[query.id] = mailbox
        self.check_open()
        self.pool.send(0, query)

    def cancel(self, ids: Iterable[int]) -> None:
        if unfinished := [each for each in ids if self._mailboxes.pop(each, None)]:
            self.pool.send(0, Cancel(unfinished))

    @property
    def is_closed(self) -> bool:
        return isinstance(self._error, Closed)

    def on_message(self, rank: int, message: Any) -> None:
        if isinstance(message, Ready):
            self.ready[rank] = message
            self._loading.put(None)
            return
        if isinstance(message, Load):
            self.latest_load = message
            return
        for update in message:
            find = self._mailboxes.pop if update.finish_reason or update.error else self._mailboxes.get
            if mailbox := find(update.id, None):
                mailbox.put(update)

    def on_end(self, error: ShardwiseError) -> None:
        self._error = error
        waiting: set[Mailbox] = {self._loading, *self._mailboxes.copy().values()}
        for mailbox in waiting:
            mailbox.put(copy.copy(error))

    def timeout(self) -> float | None:
        if self._has_job and len(self.ready) < self._ranks:
            return max(self._timeout, LEAST_LOAD_TIMEOUT)
        return self._timeout if self._mailboxes else None
