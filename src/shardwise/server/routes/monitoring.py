"""What operators and the chat page ask about the server."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from shardwise.server.lease import fleet_of

router = APIRouter()


@router.get("/health")
async def health(http: Request) -> dict[str, str]:
    for service in fleet_of(http).services:
        service.check_up()
    return {"status": "ok"}


@router.get("/metrics")
async def prometheus(http: Request) -> Response:
    return Response(generate_latest(http.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/status", include_in_schema=False)  # private, for the page
async def status(http: Request) -> dict[str, Any]:
    return {"model": fleet_of(http).services[0].name, "ranks": http.app.state.metrics.ranks()}
