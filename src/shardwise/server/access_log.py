"""An id, a line in the log and a count for each request. Nothing from a body, a query or a key is written."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwise.errors import ShardwiseError
from shardwise.server.metrics import ServerMetrics

_CLIENT_LEFT = 499  # as in nginx's log
_POLLED_PATHS = ("/health", "/metrics", "/status")
_CLIENTS_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_RESPONSE_ID = re.compile(r"(?<=/resp_)\w+")  # which is enough to read a stored response
_log = logging.getLogger(__name__)


@dataclass
class Record:
    """`request.state.record`."""

    id: str
    model: str = ""  # only ever one of the server's own names
    status: int = _CLIENT_LEFT
    is_complete: bool = False
    has_failed: bool = False

    def note_failure(self, check_open: Callable[[], None]) -> None:
        """A stream has sent its status before its model fails."""
        try:
            check_open()
        except ShardwiseError:
            self.has_failed = True


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, started = Headers(scope=scope).get("x-request-id", ""), time.perf_counter()
        record = Record(given if _CLIENTS_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}")

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name, record.id.encode()) for name in (b"x-request-id", b"request-id")]  # OpenAI's, Anthropic's
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            else:
                record.is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app({**scope, "state": {"record": record}}, receive, sending)
        except Exception:
            record.status, record.is_complete = 500, True
            raise
        finally:
            self._write(scope, record, time.perf_counter() - started)

    def _write(self, scope: Scope, record: Record, seconds: float) -> None:
        status = 503 if record.has_failed else record.status if record.is_complete else _CLIENT_LEFT
        is_poll = scope["path"] in _POLLED_PATHS and status in (200, 503)
        if not is_poll:
            self._metrics.count_request(record.model, status, seconds)
        _log.log(
            logging.DEBUG if is_poll else logging.INFO,
            "id=%s client=%s method=%s path=%s model=%s status=%d seconds=%.3f",
            record.id,
            _printable((scope["client"] or ["-"])[0]),  # a local proxy's X-Forwarded-For sets it
            scope["method"],
            _printable(_RESPONSE_ID.sub("ID", scope["path"])),
            _printable(record.model) or "-",
            status,
            seconds,
        )


def _printable(text: str) -> str:
    return quote(text[:200], safe="/:", errors="replace")
