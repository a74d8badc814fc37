"""What every request passes through: checks of its host, key and size, and ending its work if the client leaves."""

import asyncio
import hmac
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwise.server import limits
from shardwise.server.api_error import ApiError
from shardwise.server.error_shapes import refusal
from shardwise.server.host_check import HostCheck
from shardwise.server.routes import page

_OPEN_PATHS = {"/health", *page.FILES}


class GuardMiddleware:
    """`request.state` has the `body`, and a `cleanup` that is closed when the response has ended, by any road."""

    def __init__(self, app: ASGIApp, api_key: str | None, check_host: HostCheck | None) -> None:
        self._app, self._api_key, self._check_host = app, api_key, check_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._check_host:
                self._check_host(Headers(scope=scope))
            self._check_key(scope)
            body = await _read_body(scope, receive)
        except ApiError as error:
            return await refusal(scope["path"], error)(scope, receive, send)
        if body is None:
            return
        with ExitStack() as cleanup:
            state, no_more = scope["state"] | {"body": body, "cleanup": cleanup}, asyncio.Queue[Message]()
            work = asyncio.ensure_future(self._app({**scope, "state": state}, no_more.get, send))
            left = asyncio.ensure_future(receive())
            left.add_done_callback(lambda _: work.cancel())
            try:
                await work
            except asyncio.CancelledError:
                if not left.done():
                    raise
            finally:
                left.cancel()

    def _check_key(self, scope: Scope) -> None:
        if self._api_key is None or scope["path"] in _OPEN_PATHS:
            return
        headers, wanted = Headers(scope=scope), self._api_key.encode()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]  # the second is Anthropic's
        if not any(hmac.compare_digest(key.encode("latin-1"), wanted) for key in keys):
            raise ApiError(401, "Send the server's key, as Authorization: Bearer KEY.", code="invalid_api_key")


async def _read_body(scope: Scope, receive: Receive) -> bytearray | None:
    """None if the client has left."""
    body, stated = bytearray(), int(Headers(scope=scope).get("content-length", 0))
    while max(len(body), stated) <= limits.BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message["body"]
        if not message.get("more_body") and len(body) <= limits.BODY_BYTES:
            return body
    raise ApiError(413, f"The body is over the limit of {limits.BODY_BYTES:,} bytes.")
