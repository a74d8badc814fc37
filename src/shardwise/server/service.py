"""Keeping a model up, and counting the work that is admitted to it."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from shardwise.errors import HostLost, ShardwiseError, warn
from shardwise.frontend.model_identity import ModelChanged, SameModelLoader
from shardwise.server.api_error import ApiError
from shardwise.server.generator import Generator
from shardwise.server.model_entry import ModelEntry
from shardwise.server.model_kinds import load_model

Kind = TypeVar("Kind")
_POLL_SECONDS, _SPEED_SECONDS, _LONGEST_PAUSE = 0.2, 5, 60


class Service:
    def __init__(self, entry: ModelEntry) -> None:
        self.entry, self.name, self.created, self._queue_limit = entry, entry.name, int(time.time()), entry.max_queue
        self._has_fixed_hosts = entry.options.get("cluster") == "torchrun"
        self.failure: ShardwiseError | None = None  # which no restart can mend
        self._load = SameModelLoader(partial(load_model, entry), entry.model, entry.options)
        self.model = self._load()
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

    def model_for(self, kind: type[Kind], purpose: str) -> Kind:
        if not isinstance(model := self.model, kind):
            raise ApiError(400, f"{self.name} gives no {purpose}.", "model")
        self.check_up()
        return model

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
