"""Turning a stream of pieces into a response: server-sent events, or one object."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from fastapi import Response
from fastapi.responses import StreamingResponse

from shardwise.errors import Closed, ShardwiseError
from shardwise.frontend.async_calls import AsyncStream
from shardwise.frontend.inputs.prompts import Encoded
from shardwise.frontend.outputs import Completion, join
from shardwise.server.api_error import ApiError
from shardwise.server.bodies import encoded, large_json
from shardwise.server.metrics import Metrics
from shardwise.server.schemas import GenerationRequest

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_MOST_AT_ONCE = 32  # pieces, before other requests get the event loop
_LONGEST_QUICK_PROMPT = 1024  # tokens

_Batch = list[tuple[int, Completion]]  # with the index of each one's choice


class Writer(Protocol):
    """Of one choice."""

    def write(self, piece: Completion) -> dict[str, Any] | None:
        """None if there is nothing to send yet. Without streaming, the one piece is the whole completion."""


@dataclass
class Reply:
    request: GenerationRequest
    prompts: Sequence[Encoded]
    stream: AsyncStream
    new_writer: Callable[[Completion], Writer]
    kind: str  # "text_completion" or "chat.completion"
    counts_tokens: bool = True
    _tokens: int = 0
    _drafted: int = 0
    _accepted: int = 0

    async def respond(self, model: str, metrics: Metrics, arrived: float) -> Response:
        is_chat = self.kind == "chat.completion"
        head = {
            "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
            "object": self.kind + ".chunk" * (is_chat and self.request.stream),
            "created": int(time.time()),
            "model": model,
        }
        first = await anext(self.stream, None)  # until then, an error can still have its status
        metrics.first_token_seconds.observe(time.perf_counter() - arrived)
        metrics.prompt_tokens.inc(self._usage["prompt_tokens"])
        if self.request.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            events = self._events(head, self._batches(first, metrics))
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        pieces: dict[int, list[Completion]] = {}
        async for batch in self._batches(first, metrics):
            for index, piece in batch:
                pieces.setdefault(index, []).append(piece)
        return await asyncio.to_thread(self._whole, head, pieces)

    def _whole(self, head: dict[str, Any], pieces: dict[int, list[Completion]]) -> Response:
        wholes = (join(pieces[index]) for index in sorted(pieces))
        choices = [{"index": i} | (self.new_writer(each).write(each) or {}) for i, each in enumerate(wholes)]
        return large_json(head | {"choices": choices, "usage": self._usage})

    async def _events(self, head: dict[str, Any], batches: AsyncIterator[_Batch]) -> AsyncIterator[str]:
        writers: dict[int, Writer] = {}
        has_usage = self.request.stream_options.include_usage
        tail = {"usage": None} if has_usage else {}

        def events(batch: _Batch, dumps: Callable[[object], str]) -> str:
            bodies = []
            for index, piece in batch:
                if index not in writers:
                    writers[index] = self.new_writer(piece)
                if choice := writers[index].write(piece):
                    bodies.append(head | {"choices": [{"index": index} | choice]} | tail)
            return "".join(_event(body, dumps) for body in bodies)

        try:
            async for batch in batches:
                if any(index not in writers and _may_echo_much(piece) for index, piece in batch):
                    text = await asyncio.to_thread(events, batch, lambda body: "".join(encoded(body)))
                else:
                    text = events(batch, json.dumps)
                if text:
                    yield text
        except ShardwiseError as error:
            yield _event(ApiError.of(error).body)
            return
        yield _event(head | {"choices": [], "usage": self._usage}) * has_usage + "data: [DONE]\n\n"

    async def _batches(self, piece: Completion | None, metrics: Metrics) -> AsyncIterator[_Batch]:
        """The pieces that have come go out together, so a stream keeps its rate while the event loop is busy."""
        unfinished = len(self.prompts) * self.request.n
        while piece:
            pieces = [piece, *islice(iter(self.stream.poll, None), _MOST_AT_ONCE - 1)]
            for each in pieces:
                self._count(each, metrics)
                unfinished -= each.finish_reason is not None
            yield [(each.prompt_index * self.request.n + each.index, each) for each in pieces]
            await asyncio.sleep(0)  # with pieces waiting, nothing else here lets other requests run
            piece = await anext(self.stream, None)
        if unfinished:
            raise Closed("The model was closed.")

    def _count(self, piece: Completion, metrics: Metrics) -> None:
        self._tokens += len(piece.token_ids) * self.counts_tokens
        if piece.drafted or piece.accepted:
            self._drafted, self._accepted = self._drafted + piece.drafted, self._accepted + piece.accepted
            metrics.drafted_tokens.inc(piece.drafted)
            metrics.accepted_tokens.inc(piece.accepted)

    @property
    def _usage(self) -> dict[str, Any]:
        read = sum(len(each.ids) for each in self.prompts)
        usage = {"prompt_tokens": read, "completion_tokens": self._tokens, "total_tokens": read + self._tokens}
        # Not OpenAI's prediction tokens: those are the client's own guess, and the rejected count as completed.
        drafts = {"drafted_tokens": self._drafted, "accepted_tokens": self._accepted}
        return usage | drafts if self._drafted else usage


def _may_echo_much(first: Completion) -> bool:
    return first.prompt_logprobs is not None or len(first.prompt_token_ids) > _LONGEST_QUICK_PROMPT


def _event(body: object, dumps: Callable[[object], str] = json.dumps) -> str:
    return f"data: {dumps(body)}\n\n"


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
