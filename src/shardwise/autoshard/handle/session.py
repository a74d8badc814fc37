"""The caller's end of a module that the ranks hold: one call at a time, with its callbacks and its failures."""

import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardwise import system
from shardwise.autoshard.protocol.messages import Abandon, Callback, Done, Fetch, Invoke, ModuleJob, ReadBack
from shardwise.backends.registry import platform_of
from shardwise.distributed.caller.local_pool import RankPool, Role
from shardwise.distributed.caller.pool import LEAST_LOAD_TIMEOUT, Pool
from shardwise.distributed.caller.spare_ranks import KEPT_BYTES
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.errors import InvalidArgument, ShardwiseError


class Session:
    def __init__(self, setups: Sequence[RankSetup], timeout: float) -> None:
        self._timeout, self._ranks = timeout, len(setups)
        self._events: queue.SimpleQueue[Callback | None] = queue.SimpleQueue()
        self._lock, self._is_calling, self._in_callback = threading.RLock(), False, False
        self._replies: dict[int, Done] | None = None  # None until the first call
        self._fetch: Callable[[Fetch], Any] | None = None
        self._has_job = False
        self.setups = setups
        self.ready: dict[int, Ready] = {}
        self.exchange = system.create_shared_file(0)
        weakref.finalize(self, os.close, self.exchange)
        self.platform = platform_of(setups[0].device)
        worker = "xla_module" if self.platform.traces_modules else "module"
        role = Role(worker, self.exchange, uses_nccl=setups[0].route.way != "host", keeps_freed_memory=True)
        self.pool: Pool = RankPool(role, setups[0].grid, listener=self)
        for rank, setup in enumerate(setups):
            self.pool.send(rank, setup)

    def load(self, job: ModuleJob, fetch: Callable[[Fetch], Any] | None) -> None:
        self._has_job, self._fetch = True, fetch
        self.pool.send_to_all(job)

    def wait_until_ready(self, seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=seconds)
        self.pool.check_open()
        if is_ready := len(self.ready) == self._ranks:
            self._fetch = None  # lets go of the user's module
        return is_ready

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Holds the ranks and the exchange file, once any interrupted call has ended."""
        self.pool.check_open()
        with self._lock:
            if self._is_calling:
                raise ShardwiseError("A streamer, processor or criterion cannot call the model that is calling it.")
            try:
                self._is_calling = True
                self._wait(lambda callback: Abandon())
                yield
                os.ftruncate(self.exchange, min(os.fstat(self.exchange).st_size, KEPT_BYTES))
            finally:
                self._is_calling = False

    def invoke(self, message: Invoke | ReadBack, answer: Callable[[Callback], bytes] = lambda _: b"") -> list[Done]:
        """Within a turn."""
        self._replies = {}
        try:
            self.pool.send_to_all(message)
            self._wait(answer)
        except BaseException:
            self.pool.send(0, Abandon())
            raise
        replies = [self._replies[rank] for rank in range(self._ranks)]
        for error in (reply.error for reply in replies if reply.error):
            raise error if isinstance(error, ShardwiseError) else _as_ours(error)
        return replies

    def on_message(self, rank: int, message: Any) -> None:
        if isinstance(message, Fetch) and self._fetch:
            self.pool.send(rank, self._fetch(message))
            return
        if isinstance(message, Ready):
            self.ready[rank] = message
        elif isinstance(message, Done) and self._replies is not None:
            self._replies[rank] = message
        self._events.put(message if isinstance(message, Callback) else None)

    def on_end(self, error: ShardwiseError) -> None:
        self._events.put(None)

    def timeout(self, replica: range) -> float | None:
        if self._has_job and len(self.ready) < self._ranks:
            return max(self._timeout, LEAST_LOAD_TIMEOUT)
        is_waiting = self._replies is not None and len(self._replies) < self._ranks
        return self._timeout if is_waiting and not self._in_callback else None

    def _wait(self, answer: Callable[[Callback], object]) -> None:
        while self._replies is not None:
            replies = self._replies.copy()
            for rank, reply in replies.items():
                if reply.heartbeat < self.pool.shared_state.heartbeats.max():  # the others wait for it in vain
                    self.pool.fail(rank, f"raised {reply.error}" if reply.error else "returned before the others.")
            self.pool.check_open()
            if len(replies) == self._ranks:
                return
            callback = None
            with contextlib.suppress(queue.Empty):
                callback = self._events.get(timeout=0.2)
            if callback:
                self._answer(callback, answer)

    def _answer(self, callback: Callback, answer: Callable[[Callback], object]) -> None:
        try:
            self._in_callback = True
            self.pool.send(0, answer(callback))
        finally:
            self._in_callback = False


def _as_ours(error: str) -> ShardwiseError:
    headline, _, traceback = error.partition("\n\n")
    is_bad_input = headline.startswith(("ValueError", "TypeError", "IndexError", "KeyError"))
    ours = (InvalidArgument if is_bad_input else ShardwiseError)(f"The model raised {headline}")
    ours.add_note(traceback)
    return ours
