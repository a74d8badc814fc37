"""One model of the server: whether it is up, and the requests that use it or wait for it."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.frontend.model_identity import SameModelLoader
from shardwise.protocol.messages import Load
from shardwise.server.api_error import ApiError
from shardwise.server.generator import Generator
from shardwise.server.memory import Claim
from shardwise.server.model_entry import ModelEntry
from shardwise.server.model_kinds import Model, load_model
from shardwise.system import trim_heap

POLL_SECONDS, _SPEED_SECONDS = 0.2, 5
THREADS = 64  # asyncio's few would all be taken by one client's slow requests


class Service:
    """Only `open_model` runs outside the event loop."""

    def __init__(self, entry: ModelEntry) -> None:
        self.entry, self.name, self.created = entry, entry.name, int(time.time())
        self.kind: type | None = None  # until it is known
        self.claim: Claim | None = None  # where models share the memory
        self.model: Model | None = None
        self.max_context: int | None = None
        self.refusal: ApiError | None = None  # what requests get while it is down
        self.is_lost = False  # no restart can mend it
        self.is_leaving = False  # to make room, so new requests wait
        self.loading: asyncio.Task[None] | None = None
        self.last_used = 0.0
        self.admitted = self.loads = self.restarts = self.evictions = 0
        self.threads = ThreadPoolExecutor(THREADS, "shardwise", _compute_alone)
        self._tickets: set[asyncio.Future[Model]] = set()
        self._loader: SameModelLoader[Model] | None = None
        self._sampled = deque([0], maxlen=round(_SPEED_SECONDS / POLL_SECONDS) + 1)

    @property
    def state(self) -> str:
        if self.refusal or self.fault():
            return "failed" if self.is_lost else "restarting"
        return "loaded" if self.model else "loading" if self.loading else "unloaded"

    @property
    def load(self) -> Load:
        return self.model.load if isinstance(self.model, Generator) else Load()

    @property
    def tokens_per_second(self) -> float:
        return max(0, self._sampled[-1] - self._sampled[0]) / _SPEED_SECONDS

    @property
    def is_in_use(self) -> bool:
        return any(ticket.done() for ticket in self._tickets)

    @property
    def waiting(self) -> list["asyncio.Future[Model]"]:
        return [ticket for ticket in self._tickets if not ticket.done()]

    def sample_speed(self) -> None:
        self._sampled.append(self.load.sampled)

    def fault(self) -> ShardwiseError | None:
        """Of its ranks, if it is loaded."""
        try:
            if self.model:
                self.model.check_open()
        except ShardwiseError as error:
            return error
        return None

    def why_down(self) -> ApiError | None:
        if self.refusal:
            return _copy(self.refusal)
        return ApiError.restarting(fault) if (fault := self.fault()) else None

    @contextmanager
    def admitting(self, sequences: int) -> Iterator["asyncio.Future[Model]"]:
        """A ticket, which gets the model once that is loaded. From then on it keeps the model from being evicted."""
        limit = self.entry.max_queue
        if sequences > limit:
            raise ApiError(400, f"The request has {sequences} sequences, and the limit is {limit}.")
        if self.admitted + sequences > limit:
            raise ApiError(429, f"The queue of {limit} sequences is full. Try again shortly.")
        ticket = asyncio.Future[Model]()
        if self.model and not self.is_leaving:
            ticket.set_result(self.model)
        self.admitted += sequences
        self._tickets.add(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            self.admitted, self.last_used = self.admitted - sequences, time.monotonic()

    def open_model(self) -> Model:
        self._loader = self._loader or SameModelLoader(self._open_with, self.entry.model, self.entry.all_options)
        model = self._loader()
        trim_heap()  # of what was needed only to build the tokenizer
        return model

    def install(self, model: Model) -> None:
        self.model, self.kind, self.max_context, self.refusal = model, type(model), model.max_context, None
        self.loads, self.last_used = self.loads + 1, time.monotonic()
        self.set_leaving(False)

    def set_leaving(self, is_leaving: bool) -> None:
        self.is_leaving = is_leaving
        if self.model and not is_leaving:
            for ticket in self.waiting:
                ticket.set_result(self.model)

    def refuse_waiting(self, error: ApiError) -> None:
        for ticket in self.waiting:
            ticket.set_exception(_copy(error))

    def _open_with(self, options: Mapping[str, Any]) -> Model:
        return load_model(self.entry, {**options, **(self.claim.options() if self.claim else {})})


def _compute_alone() -> None:
    """Or each thread that pools hidden states would start, and keep, an OpenMP thread for every core."""
    import torch  # the models whose requests run in these threads have imported it

    torch.set_num_threads(1)


def _copy(error: ApiError) -> ApiError:
    """An error that is raised again and again keeps every traceback."""
    return ApiError(error.status, str(error), error.param, error.code)
