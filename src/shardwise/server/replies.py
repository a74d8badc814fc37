"""Running a generation, and turning its pieces into a response: server-sent events, or one object."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import islice

from fastapi import Request, Response

from shardwise.errors import Closed, ShardwiseError
from shardwise.frontend.async_calls import AsyncStream
from shardwise.frontend.outputs import Completion
from shardwise.server import event_stream
from shardwise.server.api_error import ApiError
from shardwise.server.bodies import encoded, in_thread, large_json
from shardwise.server.event_stream import KEEP_ALIVE, EventStream, spelled
from shardwise.server.generation import Generation, Usage
from shardwise.server.generator import Generator
from shardwise.server.lease import Lease, lease_model
from shardwise.server.thinking import BudgetedStream

_MOST_AT_ONCE = 32  # pieces, before other requests get the event loop
_LONGEST_QUICK_PROMPT = 1024  # tokens


async def generate(
    http: Request, model: str | None, read: Callable[[Generator, str], Generation], sequences: int = 1
) -> Response:
    """`read` gets the model, and its name for the reply."""
    arrived = time.perf_counter()
    lease = await lease_model(http, model, Generator, "text", sequences)
    reply = await in_thread(lambda: Reply(lease, read(lease.model, lease.name), arrived))
    http.state.cleanup.callback(reply.stream.cancel)
    return await reply.respond()


class Reply:
    def __init__(self, lease: Lease[Generator], generation: Generation, arrived: float) -> None:
        self._generation, self._writer, self._usage = generation, generation.writer, Usage(generation.prompts)
        self._metrics, self._arrived = lease.metrics, arrived
        is_incremental = generation.is_streamed or generation.needs_each_token
        self.stream: AsyncStream | BudgetedStream = (
            BudgetedStream(lease.model, generation.prompts[0], generation.params, generation.budget)
            if generation.budget
            else lease.model.start(generation.prompts, generation.params, is_incremental)
        )

    async def respond(self) -> Response:
        if not self._generation.is_streamed:
            pieces = [piece async for batch in self._batches(self._first_piece()) for piece in batch]
            return await asyncio.to_thread(lambda: large_json(self._writer.whole(pieces, self._usage)))
        first = asyncio.ensure_future(self._first_piece())
        await asyncio.wait([first], timeout=event_stream.KEEP_ALIVE_SECONDS)
        if first.done():
            first.result()  # until the response begins, an error can still have its status
        return EventStream(self._events(first), lambda: spelled([KEEP_ALIVE, *self._writer.keep_alive()]))

    async def _first_piece(self) -> Completion | None:
        if piece := await anext(self.stream, None):
            self._metrics.first_token_seconds.observe(time.perf_counter() - self._arrived)
            self._metrics.prompt_tokens.inc(self._usage.prompt)
            self._count(piece)
        return piece

    async def _events(self, first: asyncio.Future[Completion | None]) -> AsyncIterator[str]:
        writer, usage, begun = self._writer, self._usage, set[tuple[int, int]]()
        yield spelled(writer.begin(usage)) + spelled([KEEP_ALIVE]) * (not first.done())
        try:
            async for batch in self._batches(first):
                events = (event for piece in batch for event in writer.add(piece, usage))
                if any((each.prompt_index, each.index) not in begun and _may_echo_much(each) for each in batch):
                    text = await asyncio.to_thread(spelled, events, lambda body: "".join(encoded(body)))
                else:
                    text = spelled(events)
                begun.update((each.prompt_index, each.index) for each in batch)
                if text:
                    yield text
        except ShardwiseError as error:
            yield spelled(writer.fail(ApiError.of(error)))
        else:
            yield spelled(writer.end(usage))

    async def _batches(self, first: Awaitable[Completion | None]) -> AsyncIterator[list[Completion]]:
        """The pieces that have come go out together, so a stream keeps its rate while the event loop is busy."""
        unfinished, piece = len(self._generation.prompts) * self._generation.params.n, await first
        while piece:
            pieces = [piece, *map(self._count, islice(iter(self.stream.poll, None), _MOST_AT_ONCE - 1))]
            unfinished -= sum(each.finish_reason is not None for each in pieces)
            yield pieces
            await asyncio.sleep(0)  # with pieces waiting, nothing else here lets other requests run
            if piece := await anext(self.stream, None):
                self._count(piece)
        if unfinished:
            raise Closed("The model was closed.")

    def _count(self, piece: Completion) -> Completion:
        cached = self._usage.cached
        self._usage.add(piece)
        if self._usage.cached > cached:
            self._metrics.cached_tokens.inc(self._usage.cached - cached)
        if piece.drafted or piece.accepted:
            self._metrics.drafted_tokens.inc(piece.drafted)
            self._metrics.accepted_tokens.inc(piece.accepted)
        return piece


def _may_echo_much(first: Completion) -> bool:
    return first.prompt_logprobs is not None or len(first.prompt_token_ids) > _LONGEST_QUICK_PROMPT
