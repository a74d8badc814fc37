"""The one way by which a route gets the model that a request names."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from fastapi import Request

from shardwise.server.fleet import Fleet
from shardwise.server.metrics import Metrics

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Lease(Generic[Kind]):
    model: Kind
    name: str  # for the reply: the adapter's, if there is one
    adapter: str | None  # a key of the model's `ModelEntry.adapters`
    metrics: Metrics


def fleet_of(http: Request) -> Fleet:
    fleet: Fleet = http.app.state.fleet
    return fleet


async def lease_model(
    http: Request, name: str | None, kind: type[Kind], purpose: str, sequences: int = 1
) -> Lease[Kind]:
    """Until the response has ended, the model stays loaded and `sequences` count against its queue.

    A model of another kind is refused as one that "gives no `purpose`". Without a name, it is the first of that kind.
    """
    service, adapter = fleet_of(http).resolve(name)
    model = service.model_for(kind, purpose)
    http.state.cleanup.enter_context(service.admitting(sequences))
    return Lease(model, adapter or service.name, adapter, http.app.state.metrics)
