"""Keeping a model up, and counting the work that is admitted to it."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from shardwise.errors import HostLost, ShardwiseError, warn
from shardwise.frontend.model_identity import ModelChanged
from shardwise.server.api_error import ApiError
from shardwise.server.embedder import Embedder
from shardwise.server.generator import Generator

Kind = TypeVar("Kind")
_POLL_SECONDS, _SPEED_SECONDS, _LONGEST_PAUSE = 0.2, 5, 60


class Service:
    def __init__(
        self, name: str, load: Callable[[], Generator | Embedder], queue_limit: int, has_fixed_hosts: bool = False
    ) -> None:
        self._has_fixed_hosts = has_fixed_hosts
        self.failure: ShardwiseError | None = None  # which no restart can mend
        self.name, self.created, self._load, self._queue_limit = name, int(time.time()), load, queue_limit
        self.model = load()
        self.admitted = self.restarts = 0
        self._sampled = deque([0], maxlen=round(_SPEED_SECONDS / _POLL_SECONDS) + 1)
        self._closed = threading.Event()
        threading.Thread(target=self._supervise, name="shardwise", daemon=True).start()

    @property
    def tokens_per_second(self) -> float:
        return max(0, self._sampled[-1] - self._sampled[0]) / _SPEED_SECONDS

    def check_up(self) -> None:
        try:
            self.model.check_open()
        except ShardwiseError as error:
            raise ApiError.restarting(error) from None

    def model_for(self, name: str | None, kind: type[Kind], purpose: str) -> Kind:
        self.check_name(name)
        if not isinstance(model := self.model, kind):
            raise ApiError(400, f"{self.name} gives no {purpose}.", "model")
        self.check_up()
        return model

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"This server has the model {self.name!r}, not {name!r}.", "model", "model_not_found")

    @contextmanager
    def admitting(self, sequences: int) -> Iterator[None]:
        """Only the event loop calls this."""
        if sequences > self._queue_limit:
            raise ApiError(400, f"The request has {sequences} sequences, and the limit is {self._queue_limit}.")
        if self.admitted + sequences > self._queue_limit:
            raise ApiError(429, f"The queue of {self._queue_limit} sequences is full. Try again shortly.")
        self.admitted += sequences
        try:
            yield
        finally:
            self.admitted -= sequences

    def close(self) -> None:
        self._closed.set()
        self.model.close()

    def _supervise(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._sampled.append(self.model.load.sampled if isinstance(self.model, Generator) else 0)
            try:
                self.model.check_open()
            except ShardwiseError as error:
                self._restart(error)

    def _restart(self, cause: Exception) -> None:
        pause = 1
        while not self._closed.is_set():
            warn(f"{cause}\nStarting the ranks again.")
            try:
                self.model = self._load()
            except Exception as error:  # such as a lack of memory, which may pass
                if isinstance(error, ModelChanged) or (isinstance(error, HostLost) and self._has_fixed_hosts):
                    self.failure = error
                    self._closed.set()
                    os.kill(os.getpid(), signal.SIGTERM)
                self._closed.wait(pause)
                cause, pause = error, min(2 * pause, _LONGEST_PAUSE)
            else:
                self.restarts += 1
                if self._closed.is_set():
                    self.model.close()
                return
