"""Requests in flight, as a coroutine sees them."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from typing import Self

from shardwise.errors import Closed
from shardwise.frontend.calls import Call, Work, joined
from shardwise.frontend.engine_client import EngineClient, Letter
from shardwise.frontend.outputs import Completion
from shardwise.protocol.messages import Update

_MOST_QUICK_TOKENS = 256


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

    def qsize(self) -> int:
        return len(self._letters)

    @property
    def first(self) -> Letter:
        return self._letters[0] if self._letters else None

    def get_nowait(self) -> Letter:
        return self._letters.popleft()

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

    def __init__(self, client: EngineClient, work: Work, owner: object) -> None:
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
                if self._takes_long(letter := await self._letters.get()):
                    await asyncio.to_thread(self._assemble_from, letter)
                else:
                    self._assemble(letter)
        except Closed:
            pass
        except BaseException:
            self.cancel()
            raise
        raise StopAsyncIteration

    def poll(self) -> Completion | None:
        """The next piece, if it has come and is quickly made. Errors are left for `__anext__`."""
        while not self._ready and isinstance(first := self._letters.first, Update):
            if first.error or self._takes_long(first):
                break
            self._assemble(self._letters.get_nowait())
        return self._ready.popleft() if self._ready else None

    def _takes_long(self, letter: Letter) -> bool:
        """Such work would hold up the event loop."""
        return bool(self._searches) or (isinstance(letter, Update) and len(letter.token_ids) > _MOST_QUICK_TOKENS)

    def _assemble_from(self, letter: Letter) -> None:
        self._assemble(letter)
        while not self._ready and self._letters.qsize() and self._is_open:
            self._assemble(self._letters.get_nowait())


async def complete(client: EngineClient, work: Work) -> list[Completion]:
    async with AsyncStream(client, work, owner=None) as stream:
        return joined(client, work, [piece async for piece in stream])
