"""What operators and the chat page ask about the server."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from shardwise.server.api_error import ApiError
from shardwise.server.generator import Generator
from shardwise.server.lease import fleet_of
from shardwise.server.metrics import describe_ranks
from shardwise.server.service import Service

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(http: Request) -> dict[str, str]:
    """It stays 200 while any model can answer, or one model's fault would take the others out of service."""
    if not (fleet := fleet_of(http)).is_started:
        raise ApiError(503, "The models are loading.", code="loading")
    down = [each for each in fleet.services if each.why_down()]
    if len(down) == len(fleet.services):  # without the cause, since this route needs no key
        raise ApiError(503, "No model is up. The server's log has the cause.", code="unavailable")
    return {"status": "degraded" if down else "ok"}


@router.get("/version")
async def version(http: Request) -> dict[str, str]:
    return {"version": http.app.version}


@router.get("/metrics")
async def prometheus(http: Request) -> Response:
    return Response(generate_latest(http.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/status", include_in_schema=False)  # private, for the page
async def status(http: Request, model: str | None = None) -> dict[str, Any]:
    """By default, of the model that a chat would go to."""
    fleet = fleet_of(http)
    service, _ = fleet.resolve(model, Generator)
    chat_models = [name for name, each in fleet.names.items() if _may_chat(each, name)]
    own = {"model": service.name, "state": service.state, "ranks": describe_ranks(service)}
    return own | {"chat_models": chat_models, "is_started": fleet.is_started}


def _may_chat(service: Service, name: str) -> bool:
    """Only a loaded model shows whether it has a chat template. An adapter may bring its own."""
    if not isinstance(model := service.model, Generator):
        return service.kind is Generator
    return (model if name == service.name else model.with_adapter(name)).can_chat
