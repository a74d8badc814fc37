"""Answering the lines of OpenAI's batch files, with the server's own routes."""

import json
import secrets
from typing import Any

from shardwise.cli.batch.input_file import Line
from shardwise.cli.batch.output_file import Answer, Record
from shardwise.cli.flags import Keywords
from shardwise.errors import InvalidArgument
from shardwise.server.in_process import InProcessServer

_READ = ("custom_id", "method", "url", "body")
_GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_AT_THE_ROOT = ("v2/rerank", "tokenize", "detokenize")
_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": ...}}'


class OpenAiLines:
    def __init__(self, model: str, options: Keywords, sampling: Keywords) -> None:
        self._server, self._sampling = InProcessServer(model, options), sampling
        # Without adapters there is no choice, so a file that names one of OpenAI's models runs as it is.
        self._unused = ["stream", "stream_options", *([] if "adapters" in options else ["model"])]

    def close(self) -> None:
        self._server.close()

    async def answer(self, line: Line) -> Answer:
        key = secrets.token_hex(12)
        head: Record = {"id": f"batch_req_{key}", "custom_id": line.id}
        extra = {} if line.fault else {name: each for name, each in line.content.items() if name not in _READ}
        try:
            path, body = self._request(line)
        except InvalidArgument as error:
            return Answer(head | {"response": None, "error": {"code": "invalid_request", "message": str(error)}}, extra)
        status, reply = await self._server.post(path, body)
        head["response"] = {"status_code": status, "request_id": f"req_{key}", "body": reply}
        if status != 200:
            code = reply["error"].get("code") or reply["error"]["type"]
            return Answer(head | {"error": {"code": code, "message": reply["error"]["message"]}}, extra)
        usage = reply.get("usage") or {}
        return Answer(
            head | {"error": None}, extra, tokens=usage.get("completion_tokens", usage.get("output_tokens", 0))
        )

    def _request(self, line: Line) -> tuple[str, dict[str, Any]]:
        if line.fault:
            raise InvalidArgument(f"Line {line.number} {line.fault}")
        method, url, body = (line.content.get(name) for name in ("method", "url", "body"))
        if not line.is_openai or method not in (None, "POST") or not isinstance(url, str) or not isinstance(body, dict):
            raise InvalidArgument(f"In a batch file of OpenAI's, each line is like {_EXAMPLE}.")
        route = url.strip("/").removeprefix("v1/")  # Azure's files leave it out
        path = f"/{route}" if route in _AT_THE_ROOT else f"/v1/{route}"
        given = {name: each for name, each in body.items() if each is not None and name not in self._unused}
        return path, (self._flags_for(path) if path in _GENERATING else {}) | given

    def _flags_for(self, path: str) -> dict[str, Any]:
        """Under the route's names for them."""
        flags = dict(self._sampling)
        if path == "/v1/responses" and "max_tokens" in flags:
            flags["max_output_tokens"] = flags.pop("max_tokens")
        if path == "/v1/messages" and "stop" in flags:
            flags["stop_sequences"] = flags.pop("stop")
        if "json_schema" in flags:
            named = {"name": "reply", "schema": json.loads(flags.pop("json_schema")), "strict": True}
            if path == "/v1/messages":
                flags["output_format"] = {"type": "json_schema", "schema": named["schema"]}
            elif path == "/v1/responses":
                flags["text"] = {"format": {"type": "json_schema", **named}}
            else:
                flags["response_format"] = {"type": "json_schema", "json_schema": named}
        return flags
