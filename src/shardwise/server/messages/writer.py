"""The replies of /v1/messages."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise.frontend.chat.tools import ToolCall
from shardwise.server.api_error import ApiError
from shardwise.server.block_writer import BlockWriter, Kind
from shardwise.server.chat import ChatInput, arguments_of
from shardwise.server.error_shapes import anthropic_error
from shardwise.server.generation import Event, Generation, Usage
from shardwise.server.generator import Generator
from shardwise.server.messages.request import MessagesRequest
from shardwise.server.transcript import packed


def read_messages(request: MessagesRequest, generator: Generator, model: str) -> Generation:
    chat = ChatInput(generator, request.as_chat())
    return chat.generation(chat.prompt(), _Writer(request, model), needs_each_token=True)


class _Writer(BlockWriter):
    def __init__(self, request: MessagesRequest, model: str) -> None:
        super().__init__(not request.tool_choice.disable_parallel_tool_use, request.thinking.type != "disabled")
        self._request, self._omits_reasoning = request, request.thinking.display == "omitted"
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}

    def begin(self, usage: Usage) -> Iterable[Event]:
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
        return [{"type": "message_start", "message": self._head | empty}]

    def end(self, usage: Usage) -> Iterable[Event]:
        return [{"type": "message_delta", "delta": self._stop(usage), "usage": _usage(usage)}, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> Iterable[Event]:
        return [anthropic_error(error)]

    def keep_alive(self) -> Iterable[Event]:
        return [{"type": "ping"}]

    def _open(self, kind: Kind) -> Iterable[Event]:
        block = (
            {"type": "text", "text": ""} if kind == "text" else {"type": "thinking", "thinking": "", "signature": ""}
        )
        return [self._event("start", content_block=block)]

    def _delta(self, kind: Kind, text: str) -> Iterator[Event]:
        if kind == "text":
            yield self._event("delta", delta={"type": "text_delta", "text": text})
        elif not self._omits_reasoning:
            yield self._event("delta", delta={"type": "thinking_delta", "thinking": text})

    def _close(self, kind: Kind, text: str) -> Iterator[Event]:
        block = {"type": "text", "text": text}
        if kind == "reasoning":
            shown, carried = ("", text) if self._omits_reasoning else (text, "")
            block = {"type": "thinking", "thinking": shown, "signature": packed(carried)}
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")
        self._blocks.append(block)

    def _call(self, call: ToolCall) -> Iterator[Event]:
        block = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": call["function"]["name"]}
        yield self._event("start", content_block={**block, "input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments_of(call)})
        yield self._event("stop")
        self._blocks.append({**block, "input": call["function"]["arguments"]})

    def _finished(self, usage: Usage) -> dict[str, Any]:
        return self._head | {"content": self._blocks, "usage": _usage(usage)} | self._stop(usage)

    def _event(self, step: str, **fields: Any) -> Event:
        return {"type": f"content_block_{step}", "index": len(self._blocks), **fields}

    def _stop(self, usage: Usage) -> dict[str, Any]:
        if self._is_cut:
            reason = "max_tokens" if usage.generated >= self._request.max_tokens else "model_context_window_exceeded"
        elif self._has_calls:
            reason = "tool_use"
        elif self._last and self._last.stop_string in (self._request.stop_sequences or ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, Any]:
    """Unlike OpenAI's, the counts of the input add up to the prompt."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
