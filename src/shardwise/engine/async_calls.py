"""Requests in flight, as a coroutine sees them."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from typing import Self

from shardwise.engine.calls import Call, Work, joined
from shardwise.engine.client import Client, Letter
from shardwise.engine.completion import Completion
from shardwise.errors import Closed


class _Mailbox:
    """Any thread may put. The loop is woken only if the reader is waiting."""

    def __init__(self) -> None:
        self._letters: deque[Letter] = deque()
        self._waiting: deque[asyncio.Future[None]] = deque()

    def put(self, letter: Letter) -> None:
        self._letters.append(letter)
        with contextlib.suppress(IndexError, RuntimeError):  # nobody waits, or the loop is closed
            future = self._waiting.pop()
            future.get_loop().call_soon_threadsafe(lambda: None if future.done() else future.set_result(None))

    async def get(self) -> Letter:
        while not self._letters:
            future = asyncio.get_running_loop().create_future()
            self._waiting.append(future)
            try:
                if not self._letters:
                    await future
            finally:
                self._waiting.clear()
        return self._letters.popleft()


class AsyncStream(Call):
    """An asynchronous iterator of pieces. Leaving its loop cancels it, and so does cancelling its task."""

    def __init__(self, client: Client, work: Work, owner: object) -> None:
        self._letters = _Mailbox()
        super().__init__(client, work, owner, self._letters)

    async def aclose(self) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def __aiter__(self) -> AsyncIterator[Completion]:
        async with self:
            while piece := await anext(self, None):
                yield piece

    async def __anext__(self) -> Completion:
        try:
            while self._is_open:
                if self._ready:
                    return self._ready.popleft()
                self._assemble(await self._letters.get())
                if self._searches and not self._ready:
                    await asyncio.sleep(0)  # a round's letters come all at once, and each takes a while
        except Closed:
            pass
        except BaseException:
            self.cancel()
            raise
        raise StopAsyncIteration


async def complete(client: Client, work: Work) -> list[Completion]:
    async with AsyncStream(client, work, owner=None) as stream:
        return joined(client, work, [piece async for piece in stream])
