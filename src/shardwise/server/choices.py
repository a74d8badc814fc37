"""The reply of OpenAI's completions and chat completions: a list of choices."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from shardwise.frontend.outputs import Completion, join
from shardwise.server.api_error import ApiError
from shardwise.server.generation import Event, Usage
from shardwise.server.schemas import ChatRequest, GenerationRequest


class ChoiceWriter(Protocol):
    def write(self, piece: Completion) -> dict[str, Any] | None:
        """None if there is nothing to send yet. Without streaming, the one piece is the whole completion."""


class ChoicesWriter:
    def __init__(
        self,
        request: GenerationRequest,
        model: str,
        new_writer: Callable[[Completion], ChoiceWriter],
        counts_tokens: bool = True,
    ) -> None:
        self._request, self._new_writer, self._counts_tokens = request, new_writer, counts_tokens
        self._writers: dict[int, ChoiceWriter] = {}
        self._is_chat = isinstance(request, ChatRequest)
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * request.stream if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, pieces: Sequence[Completion], usage: Usage) -> dict[str, Any]:
        by_choice: dict[int, list[Completion]] = {}
        for piece in pieces:
            by_choice.setdefault(self._index(piece), []).append(piece)
        choices = [self._choice(join(by_choice[index])) for index in sorted(by_choice)]
        return self._head | {"choices": choices, "usage": self._usage(usage)}

    def begin(self, usage: Usage) -> Iterable[Event]:
        return ()

    def add(self, piece: Completion, usage: Usage) -> Iterable[Event]:
        if (choice := self._choice(piece)) is None:
            return ()
        chunk, options = self._head | {"choices": [choice]}, self._request.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage(usage) if options.continuous_usage_stats else None
        return [chunk]

    def end(self, usage: Usage) -> Iterable[Event]:
        if self._request.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage(usage)}
        yield "data: [DONE]"

    def fail(self, error: ApiError) -> Iterable[Event]:
        return [error.body]

    def keep_alive(self) -> Iterable[Event]:
        return ()

    def _index(self, piece: Completion) -> int:
        return piece.prompt_index * self._request.n + piece.index

    def _choice(self, piece: Completion) -> dict[str, Any] | None:
        if (index := self._index(piece)) not in self._writers:
            self._writers[index] = self._new_writer(piece)
        if self._request.include_stop_str_in_output and piece.stop_string and piece.stop_string in self._request.stops:
            piece = replace(piece, text=piece.text + piece.stop_string)
        return (choice := self._writers[index].write(piece)) and {"index": index} | choice

    def _usage(self, usage: Usage) -> dict[str, Any]:
        generated = usage.generated * self._counts_tokens
        counts: dict[str, Any] = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": generated,
            "total_tokens": usage.prompt + generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }
        if self._is_chat:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning}
        if usage.drafted:
            # Not OpenAI's prediction tokens: those are the client's own guess, and the rejected count as completed.
            counts |= {"drafted_tokens": usage.drafted, "accepted_tokens": usage.accepted}
        return counts
