"""The list of models."""

from typing import Any

from fastapi import APIRouter, Request

from shardwise.server.lease import fleet_of

router = APIRouter()


@router.get("/v1/models")
async def models(http: Request) -> dict[str, Any]:
    return {"object": "list", "data": [await model(name, http) for name in fleet_of(http).names]}


@router.get("/v1/models/{name:path}")
async def model(name: str, http: Request) -> dict[str, Any]:
    service, adapter = fleet_of(http).resolve(name)
    entry = {"id": name, "object": "model", "created": service.created, "owned_by": "shardwise"}
    entry |= {"max_model_len": service.max_context, "state": service.state}
    return entry | ({"parent": service.name} if adapter else {})
