"""JSON in and out, in short pieces of work. Python's parser and encoder hold the GIL for all that they are given."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from shardwise.server import limits
from shardwise.server.api_error import NOT_JSON, ApiError

_Result = TypeVar("_Result")
_SMALL_BYTES, _LARGE_BYTES = 16 << 10, 1 << 20
_SLICE_BYTES, _SLICE_ITEMS = 128 << 10, 128
_large_bodies = ThreadPoolExecutor(1, "shardwise")  # one at a time, which bounds their memory too


class JsonRoute(APIRoute):
    """For an endpoint `(body, http)`. FastAPI would parse and check the body on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        endpoint: Callable[[BaseModel, Request], Awaitable[Response]] = self.endpoint
        kind = endpoint.__annotations__["body"]

        async def handle(http: Request) -> Response:
            # A web page can send the other types to any site without asking it first.
            media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
            if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
                raise ApiError(400, NOT_JSON)
            if len(raw := http.state.body) <= _SMALL_BYTES:
                return await endpoint(read_body(kind, raw), http)
            threads = _large_bodies if len(raw) > _LARGE_BYTES else None
            return await endpoint(await asyncio.get_running_loop().run_in_executor(threads, read_body, kind, raw), http)

        return handle


async def in_thread(work: Callable[[], _Result]) -> _Result:
    """For work on a body. A long text or a grammar takes a while."""
    try:
        return await asyncio.to_thread(work)
    except RecursionError:
        raise ApiError(400, "The request is nested too deeply.") from None


def read_body(kind: type[BaseModel], raw: bytearray) -> BaseModel:
    """It empties `raw`, which would otherwise last as long as the request."""
    try:
        _check_counts(raw)
        text = raw.decode("utf-8-sig", "surrogatepass")
        raw.clear()
        # Other threads get their turn whenever the parser calls Python code.
        given = json.loads(text, parse_int=lambda x: int(x), parse_float=lambda x: float(x), object_hook=lambda x: x)
        del text
        return kind.model_validate(given)
    except ValidationError as error:
        raise ApiError.invalid(error.errors(include_input=False)) from None
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except ValueError:
        raise ApiError(400, NOT_JSON) from None
    finally:
        raw.clear()


def _check_counts(raw: bytearray) -> None:
    """Parsed, three bytes of JSON can take seventy, so values are counted first."""
    if len(raw) <= limits.BODY_OBJECTS:
        return
    values = objects = 0
    for structure, strings in _outside_strings(raw):
        values += structure.count(b",")
        objects += strings + structure.count(b"[") + structure.count(b"{")
        if objects > limits.BODY_OBJECTS:
            raise ApiError(400, f"The body is over the limit of {limits.BODY_OBJECTS:,} strings, lists and objects.")
        if values > limits.BODY_VALUES:
            raise ApiError(400, f"The body is over the limit of {limits.BODY_VALUES:,} values, such as token ids.")


def _outside_strings(raw: bytearray) -> Iterator[tuple[bytes, int]]:
    """For each slice: what is left without its strings, and how many begin in it."""
    is_inside, escape = False, b""
    for start in range(0, len(raw), _SLICE_BYTES):
        piece = (escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts, escape = piece.split(b'"'), b"\\" * piece.endswith(b"\\")
        yield b"".join(parts[is_inside::2]), (len(parts) - is_inside) // 2
        is_inside ^= len(parts) % 2 == 0


def large_json(body: dict[str, Any]) -> Response:
    """In ASCII, as errors are. Call it in a thread."""
    return Response("".join(encoded(body)), media_type="application/json")


def encoded(value: object, is_in_item: bool = False) -> Iterator[str]:
    """Pieces of what `json.dumps` gives. A reply has a list of choices or vectors, and each of those long lists."""
    if isinstance(value, dict) and value:
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from encoded(each, is_in_item)
        yield "}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _SLICE_ITEMS if is_in_item else 1):
            yield ", " if start else "["
            if is_in_item:
                yield json.dumps(value[start : start + _SLICE_ITEMS])[1:-1]
            else:
                yield from encoded(value[start], True)
        yield "]"
    else:
        yield json.dumps(value)
