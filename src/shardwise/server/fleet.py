"""The models of one server: loading them, at the start or on demand, and keeping them up."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from shardwise.errors import HostLost
from shardwise.frontend.model_identity import ModelChanged
from shardwise.logger import warn
from shardwise.server.api_error import ApiError
from shardwise.server.eviction import make_room
from shardwise.server.generator import Generator
from shardwise.server.memory import Claim, free_closed_models, set_budgets
from shardwise.server.model_entry import ModelEntry
from shardwise.server.model_kinds import kind_of
from shardwise.server.service import POLL_SECONDS, Service
from shardwise.sharding.sizes import format_bytes
from shardwise.threads import in_background

T = TypeVar("T")
_LONGEST_PAUSE = 60
_log = logging.getLogger(__name__)


class Fleet:
    """With a limit on the memory, a model is loaded when a request needs it. Without one, all stay loaded."""

    def __init__(self, entries: Sequence[ModelEntry], limit: int | None = None) -> None:
        self.services, self._limit = list(map(Service, entries)), limit
        self.names = {name: each for each in self.services for name in (each.name, *each.entry.adapters)}
        self.is_started = self.is_opening = False  # the second while a thread reads a model
        self.kinds_known = asyncio.Event()
        self._one_load = asyncio.Lock()  # each load sizes itself by the free memory, and imports modules
        self._is_draining = False
        self._last_loss: Exception | None = None

    def resolve(self, name: str | None, kind: type = object) -> tuple[Service, str | None]:
        """The base model, and the adapter if `name` is one. Without a name, the first model of the kind."""
        if name is None:
            suited = (each for each in self.services if each.kind and issubclass(each.kind, kind))
            return next(suited, self.services[0]), None
        if (service := self.names.get(name)) is None:
            known = f"model{'s' * (len(self.names) > 1)} {', '.join(map(repr, self.names))}"
            raise ApiError(404, f"This server has the {known}, not {name!r}.", "model", "model_not_found")
        return service, None if name == service.name else name

    def demand(self, service: Service) -> None:
        """A request waits for it."""
        if self._limit and not service.loading:
            self._begin(service, self._load_on_demand(service))

    async def run(self, announce: Callable[[], None]) -> None:
        """It raises if a model cannot be loaded at the start, or once every model is lost."""
        if self._limit or len(self.services) > 1:
            await self._in_thread(self._survey)
        self.kinds_known.set()
        for service in () if self._limit else self.services:
            await self._begin(service, self._load(service))
        self.is_started = True
        announce()
        while not (self._last_loss and all(each.is_lost for each in self.services)):
            await asyncio.sleep(POLL_SECONDS)
            for service in self.services:
                service.sample_speed()
                if fault := service.fault():
                    self._recover(service, fault)
        raise self._last_loss

    def drain(self) -> None:
        """Admitted requests may finish, unless the server never got ready."""
        self._is_draining = True
        if not self.is_started:
            self._refuse_all()

    def close(self) -> None:
        self._refuse_all()
        for service in self.services:
            if service.model:
                service.model.close()

    def _refuse_all(self) -> None:
        for service in self.services:
            service.refusal = ApiError(503, "The server is shutting down.")
            service.refuse_waiting(service.refusal)
        self.kinds_known.set()

    def _survey(self) -> None:
        """Finds a wrong name or a model that can never fit now, and not at its first request."""
        for each in self.services:
            _log.info("Finding %s.", each.name)  # which may download it
            each.kind = kind_of(each.entry)
            if each.kind is not Generator and len(self.services) > 1:
                each.entry = each.entry.without_generation_flags()
            if self._limit or "cluster" not in each.entry.options:  # whose memory is on other hosts
                each.claim = Claim(each.entry, each.kind is Generator)
        set_budgets([each.claim for each in self.services if each.claim], self._limit)

    def _begin(self, service: Service, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        async def run() -> None:
            try:
                await work
            finally:
                service.loading = None

        service.loading = asyncio.create_task(run())
        return service.loading

    async def _load(self, service: Service) -> None:
        async with self._one_load:
            if service.model or (self._limit and not service.waiting) or not await self._make_room(service):
                return
            _log.info("Loading %s.", service.name)
            if service.loads > service.evictions:  # its ranks have failed
                await asyncio.to_thread(free_closed_models)
            started, model = time.monotonic(), await self._in_thread(service.open_model)
            seconds, size = time.monotonic() - started, ""
            if claim := service.claim:
                claim.measure(model.ranks)
                size = f" With a full KV cache it takes {format_bytes(claim.expected)}." * claim.has_kv_cache
                if self._limit and claim.expected > self._limit:
                    warn(f"{service.name} takes {format_bytes(claim.expected)}, which is more than --max-memory.")
            with ExitStack() as without_room:
                without_room.callback(model.close)
                if not await self._make_room(service):  # by its real size
                    return
                without_room.pop_all()
            service.install(model)
            _log.info("Loaded %s in %.1f s.%s", service.name, seconds, size)

    async def _make_room(self, service: Service) -> bool:
        """False if its clients left while a busy model was in the way."""
        if not (self._limit and service.claim):
            return True
        return await make_room(self.services, self._limit - service.claim.expected, lambda: bool(service.waiting))

    async def _load_on_demand(self, service: Service) -> None:
        try:
            await self._load(service)
        except Exception as error:  # the next request tries again
            if not self._give_up(service, error):
                warn(f"{service.name} could not be loaded: {error}")
                service.refuse_waiting(_not_loaded(service, error))

    def _recover(self, service: Service, fault: Exception) -> None:
        service.model = None
        if self._limit:
            warn(f"{service.name}: {fault}\nIts next request starts the ranks again.")
            service.restarts += 1
        else:
            service.refusal = ApiError.restarting(fault)
            self._begin(service, self._restart(service, fault))

    async def _restart(self, service: Service, cause: Exception) -> None:
        pause = 1
        while not self._is_draining:
            warn(f"{service.name}: {cause}\nStarting the ranks again.")
            try:
                await self._load(service)
            except Exception as error:  # such as a lack of memory, which may pass
                if self._give_up(service, error):
                    return
                await asyncio.sleep(pause)
                cause, pause = error, min(2 * pause, _LONGEST_PAUSE)
            else:
                service.restarts += 1
                return

    def _give_up(self, service: Service, error: Exception) -> bool:
        has_fixed_hosts = service.entry.options.get("cluster") == "torchrun"
        if isinstance(error, ModelChanged) or (isinstance(error, HostLost) and has_fixed_hosts):
            _log.error("%s cannot be served any more: %s", service.name, error)
            service.is_lost, service.refusal, self._last_loss = True, _not_loaded(service, error), error
            service.refuse_waiting(service.refusal)
        return service.is_lost

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Not one of asyncio's, whose end a shutdown would wait for: a download can take hours."""
        self.is_opening = True
        outcome = in_background(work)
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            self.is_opening = not outcome.done()


def _not_loaded(service: Service, error: Exception) -> ApiError:
    """A rank's traceback goes only to the log."""
    headline = str(error).partition("\n")[0]
    return ApiError(503, f"{service.name} could not be loaded. {headline}", "model")
