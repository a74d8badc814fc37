"""OpenAI's Responses API."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from shardwise.server.api_error import ApiError
from shardwise.server.bodies import JsonRoute, in_thread
from shardwise.server.generator import Generator
from shardwise.server.lease import lease_model
from shardwise.server.replies import generate
from shardwise.server.responses.reader import ResponseInput
from shardwise.server.responses.request import ResponsesRequest
from shardwise.server.responses.store import ResponseStore, not_stored

router, _with_bodies = APIRouter(), APIRouter(route_class=JsonRoute)


@_with_bodies.post("/v1/responses")
async def create_response(body: ResponsesRequest, http: Request) -> Response:
    store = _store_of(http)
    return await generate(http, body.model, lambda model, name: ResponseInput(store, body, model).generation(name))


@_with_bodies.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, http: Request) -> Response:
    lease = await lease_model(http, body.model, Generator, "text")
    count = await in_thread(lambda: ResponseInput(_store_of(http), body, lease.model).count_tokens())
    return JSONResponse({"object": "response.input_tokens", "input_tokens": count})


router.include_router(_with_bodies)


@router.get("/v1/responses/{key}")
async def retrieve_response(key: str, http: Request) -> Response:
    if http.query_params.get("stream") == "true":
        raise ApiError(400, "A stored response cannot be streamed again.", "stream")
    if (stored := _store_of(http).get(key)) is None:
        raise not_stored(404, f"The response {key[:100]!r}")
    return Response(stored.response, media_type="application/json")


@router.delete("/v1/responses/{key}")
async def delete_response(key: str, http: Request) -> Response:
    if _store_of(http).remove(key) is None:
        raise not_stored(404, f"The response {key[:100]!r}")
    return JSONResponse({"id": key, "object": "response", "deleted": True})


def _store_of(http: Request) -> ResponseStore:
    store: ResponseStore = http.app.state.responses
    return store
