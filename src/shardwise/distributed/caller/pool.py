"""What the caller does for its ranks, wherever they run: sending in order, watching for progress, and ending them."""

import copy
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from shardwise.distributed.channel import pickled
from shardwise.distributed.shared_state import Checking, SharedState
from shardwise.errors import Closed, CommunicatorFailed, KernelsFailed, RankFailed, ShardwiseError
from shardwise.sharding.grid import Grid

POLL_SECONDS = 0.2
LEAST_LOAD_TIMEOUT = 60  # a rank shows no progress while it imports


class Listener(Protocol):
    """Called from the pool's threads."""

    def on_message(self, rank: int, message: Any) -> None: ...

    def on_end(self, error: ShardwiseError) -> None: ...

    def timeout(self, replica: range) -> float | None:
        """How long these ranks may stand still, or None while they have no work."""


class Pool(ABC):
    """Sockets are used only by the pool's own threads, so Ctrl-C in the caller cannot cut a message in two."""

    shared_state: SharedState

    def __init__(self, grid: Grid, listener: Listener) -> None:
        self._grid, self._listener = grid, listener
        self._owner = os.getpid()
        self.pids: list[int] = []
        self.error: ShardwiseError | None = None  # why it has ended
        self._outbox: queue.SimpleQueue[tuple[Sequence[int], bytes] | None] = queue.SimpleQueue()
        self._ending, self._ended = threading.RLock(), threading.Event()
        self._afterwards: list[Callable[[], None]] = []
        try:
            for job in [*self._start(), self._send_all, self._watch]:
                threading.Thread(target=self._guarded, args=(job,), name="shardwise", daemon=True).start()
        except BaseException:
            self.close()
            raise

    def send(self, rank: int, message: object) -> None:
        self.send_to([rank], message)

    def send_to(self, ranks: Sequence[int], message: object) -> None:
        """In one step, so that Ctrl-C cannot leave some ranks without it."""
        # Not on the sending thread: Python 3.11 corrupts an object if two threads first ask for its __dict__ at once.
        self.send_pickled(ranks, pickled(message))

    def send_pickled(self, ranks: Sequence[int], payload: bytes) -> None:
        self._outbox.put((ranks, payload))

    def send_to_all(self, message: object) -> None:
        self.send_to(range(self._grid.ranks), message)

    def when_ended(self, action: Callable[[], None]) -> None:
        with self._ending:
            self._afterwards.append(action)
            if self._ended.is_set():
                action()

    def check_open(self) -> None:
        if os.getpid() != self._owner:
            raise ShardwiseError("This model belongs to the process that loaded it. Load another after a fork.")
        if self.error:
            raise copy.copy(self.error)  # the original would keep the traceback, and so the model, alive

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._end(Closed("The model is closed."))

    def fail(self, rank: int, cause: str) -> None:
        self._end(RankFailed(rank, cause))

    @abstractmethod
    def _start(self) -> list[Callable[[], None]]:
        """Sets `shared_state` and `pids`, and returns the jobs that receive."""

    @abstractmethod
    def _deliver(self, ranks: Sequence[int], payload: bytes) -> None: ...

    @abstractmethod
    def _kill(self) -> None:
        """At once."""

    @abstractmethod
    def _clear_up(self) -> None:
        """It may wait for the ranks to be gone."""

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # such as MemoryError: without this thread, calls would wait in vain
            self._end(ShardwiseError(f"Talking to the ranks failed, so the model was closed: {error!r}"))

    def _send_all(self) -> None:
        while (item := self._outbox.get()) is not None:
            self._deliver(*item)
            del item

    def _watch(self) -> None:
        # Counts polls, not clock time, so that suspending the caller is no fault of the ranks.
        seen = dict.fromkeys(self._grid.replicas, (-1, 0.0))
        while not self._ended.wait(POLL_SECONDS):
            for replica, (previous, stalled) in seen.items():
                progress = self.shared_state.progress(replica)
                timeout = (
                    CommunicatorFailed.DEADLINE
                    if self.shared_state.connecting[replica].any()
                    else self._listener.timeout(replica)
                )
                if timeout is None or progress != previous:
                    stalled = 0
                elif (stalled := stalled + POLL_SECONDS) > timeout:
                    cause = f"is stuck: no progress within the timeout of {timeout:g} seconds."
                    self.fail(self.shared_state.slowest_rank(replica, self._grid.tp), cause)
                seen[replica] = progress, stalled

    def _end(self, error: ShardwiseError) -> None:
        """The first reason wins. Ranks hold nothing that needs an orderly exit."""
        with self._ending:
            if self._ended.is_set():
                return
            self._ended.set()
            if self.pids and self.shared_state.connecting.any() and not isinstance(error, Closed | CommunicatorFailed):
                error = CommunicatorFailed(str(error))
            if self.pids and isinstance(error, RankFailed) and (checking := self.shared_state.checking[error.rank]):
                error = KernelsFailed(str(error), in_graph=bool(checking == Checking.GRAPHS))
            self._kill()
            self.error = error
            self._listener.on_end(error)
            self._outbox.put(None)
            self._clear_up()
            for action in self._afterwards:
                action()
