"""Assembling the routes."""

from importlib import metadata

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from shardwise.errors import ShardwiseError
from shardwise.server.api_error import ApiError
from shardwise.server.error_shapes import refusal
from shardwise.server.fleet import Fleet
from shardwise.server.metrics import ServerMetrics
from shardwise.server.responses.store import ResponseStore
from shardwise.server.routes import audio, generation, messages, models, monitoring, page, pooling, responses, tokens

_SUBJECTS = (generation, responses, messages, tokens, pooling, audio, models, monitoring, page)
_ROUTES = (
    "The API has /v1/chat/completions, /v1/responses, /v1/messages, /v1/models and more. "
    "A base URL ends in /v1 for OpenAI's clients, and before it for Anthropic's."
)


def create_app(fleet: Fleet) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(title="shardwise", version=metadata.version("shardwise"), docs_url=None, redoc_url=None)
    app.state.fleet, app.state.metrics = fleet, ServerMetrics(fleet)
    app.state.responses = ResponseStore()
    for kind in (ApiError, ShardwiseError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    for subject in _SUBJECTS:
        app.include_router(subject.router)
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        error = ApiError(404, f"There is no route {http.scope['path'][:200]}. {_ROUTES}")
    response = refusal(http.scope["path"], ApiError.of(error))
    response.headers.update(getattr(error, "headers", None) or {})
    return response
