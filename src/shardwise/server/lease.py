"""The one way by which a route gets the model that a request names."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from fastapi import Request

from shardwise.server.api_error import ApiError
from shardwise.server.fleet import Fleet
from shardwise.server.generator import Generator
from shardwise.server.metrics import Metrics

Kind = TypeVar("Kind")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Lease(Generic[Kind]):
    model: Kind  # it applies the adapter by itself
    name: str  # for the reply: the adapter's, if there is one
    metrics: Metrics
    _threads: Executor

    async def in_own_thread(self, work: Callable[[], _Result]) -> _Result:
        """For work that waits for the model. In the server's threads, its queue would hold up the other models."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def fleet_of(http: Request) -> Fleet:
    fleet: Fleet = http.app.state.fleet
    return fleet


async def lease_model(
    http: Request, name: str | None, kind: type[Kind], purpose: str, sequences: int = 1
) -> Lease[Kind]:
    """Until the response has ended, the model stays loaded and `sequences` count against its queue.

    A model of another kind is refused as one that "gives no `purpose`". Without a name, it is the first of that kind.
    """
    fleet, record = fleet_of(http), http.state.record
    await fleet.kinds_known.wait()
    service, adapter = fleet.resolve(name, kind)
    record.model, wrong_kind = adapter or service.name, f"{service.name} gives no {purpose}."
    if service.kind and not issubclass(service.kind, kind):
        raise ApiError(400, wrong_kind, "model")
    if refusal := service.why_down():
        raise refusal
    ticket = http.state.cleanup.enter_context(service.admitting(sequences))
    if not ticket.done():
        fleet.demand(service)
    if not isinstance(model := await ticket, kind):
        raise ApiError(400, wrong_kind, "model")
    http.state.cleanup.callback(record.note_failure, ticket.result().check_open)
    if adapter and isinstance(model, Generator):  # no other kind loads with any
        model = cast(Kind, model.with_adapter(adapter))
    return Lease(model, record.model, http.app.state.metrics.of(record.model), service.threads)
