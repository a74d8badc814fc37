"""The routes for one model, called without a socket."""

import asyncio
import json
import sys
from collections.abc import Mapping
from typing import Any

from starlette.types import Message

from shardwise.server.access_log import AccessLog
from shardwise.server.app import create_app
from shardwise.server.fleet import Fleet
from shardwise.server.middleware import GuardMiddleware
from shardwise.server.model_entry import ModelEntry
from shardwise.server.model_kinds import load_model


class InProcessServer:
    """Its queue has no limit, and it does not start dead ranks again."""

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        entry = ModelEntry(model, model, options, max_queue=sys.maxsize, adapters=options.get("adapters", {}))
        api = create_app(fleet := Fleet([entry]))
        self._app = AccessLog(GuardMiddleware(api, api_key=None, check_host=None), api.state.metrics)
        self._model = load_model(entry, options)
        fleet.services[0].install(self._model)
        fleet.kinds_known.set()

    def close(self) -> None:
        self._model.close()

    async def post(self, path: str, body: object) -> tuple[int, Any]:
        """The reply's status and JSON. It raises if a rank has died."""
        incoming, sent = asyncio.Queue[Message](), list[Message]()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "client": None}
        await self._app(scope | {"headers": [(b"content-type", b"application/json")]}, incoming.get, send)
        if (status := sent[0]["status"]) >= 500:
            self._model.check_open()
        return status, json.loads(b"".join(each.get("body", b"") for each in sent))
