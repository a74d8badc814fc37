"""Each family of routes has its API's own shape of errors, also for those that come before a route is reached."""

import json
from collections.abc import Callable
from typing import Any

from fastapi import Response

from shardwise.server.api_error import ApiError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # At these words, Claude Code compacts its conversation.
    message = "prompt is too long: " * (error.code == "context_length_exceeded") + error.body["error"]["message"]
    return {"type": "error", "error": {"type": kind, "message": message}}


# By the start of the path. Any other has OpenAI's.
_SHAPES: dict[str, Callable[[ApiError], dict[str, Any]]] = {"/v1/messages": anthropic_error}


def refusal(path: str, error: ApiError) -> Response:
    body = next((shape(error) for start, shape in _SHAPES.items() if path.startswith(start)), error.body)
    # In ASCII, since a request's text may hold half of a surrogate pair.
    return Response(json.dumps(body), error.status, _HEADERS.get(error.status), "application/json")
