"""Server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable

from fastapi.responses import StreamingResponse
from starlette.types import Send

from shardwise.server.generation import Event

KEEP_ALIVE = ": keep-alive"
KEEP_ALIVE_SECONDS = 5.0  # proxies and clients give up on a silent connection, some after only 30


class EventStream(StreamingResponse):
    """While `texts` gives nothing, as during a long prefill or a long tool call, it sends `keep_alive()`."""

    def __init__(self, texts: AsyncIterator[str], keep_alive: Callable[[], str]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(texts, headers=headers, media_type="text/event-stream")
        self._texts, self._keep_alive = texts, keep_alive
        self._sending, self._last_sent = asyncio.Lock(), 0.0

    async def stream_response(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        self._last_sent = time.monotonic()
        filler = asyncio.create_task(self._fill_silences(send))  # a timeout around each token would cost more
        try:
            async for text in self._texts:
                await self._send(send, text)
        finally:
            filler.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _fill_silences(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
            if self._sending.locked():  # nobody reads
                self._last_sent = time.monotonic()
            elif time.monotonic() >= self._last_sent + KEEP_ALIVE_SECONDS:
                await self._send(send, self._keep_alive())

    async def _send(self, send: Send, text: str) -> None:
        async with self._sending:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            self._last_sent = time.monotonic()


def spelled(events: Iterable[Event], dumps: Callable[[object], str] = json.dumps) -> str:
    def lines(event: Event) -> str:
        if isinstance(event, str):
            return event
        return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {dumps(event)}"

    return "".join(f"{lines(each)}\n\n" for each in events)
