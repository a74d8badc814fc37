"""The replies of /v1/responses."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from shardwise.frontend.chat.tools import ToolCall
from shardwise.frontend.outputs import Completion
from shardwise.server.api_error import ApiError
from shardwise.server.block_writer import BlockWriter, Kind
from shardwise.server.generation import Event, Usage
from shardwise.server.responses.request import ResponsesRequest
from shardwise.server.responses.store import item_id
from shardwise.server.responses.tools import Toolbox
from shardwise.server.schemas import check_size
from shardwise.server.transcript import packed

_Fields = dict[str, Any]
# By the type of a part: the list that it is in, the start of its own events' types, and that of its text's.
_PARTS = {
    "output_text": ("content", "content_part", "output_text"),
    "reasoning_text": ("content", "content_part", "reasoning_text"),
    "summary_text": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
}
# By the type of a call: the start of its id, the field of what the model wrote, and the start of that one's events.
_CALLS = {
    "function_call": ("fc", "arguments", "function_call_arguments"),
    "custom_tool_call": ("ctc", "input", "custom_tool_call_input"),
}
_ECHOED = ["instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"]
_ECHOED += ["temperature", "top_logprobs", "top_p", "truncation"]


class ResponseWriter(BlockWriter):
    """`keep` gets the finished response before the client does."""

    def __init__(
        self,
        request: ResponsesRequest,
        model: str,
        toolbox: Toolbox,
        logprobs_of: Callable[[Completion], list[_Fields]],
        keep: Callable[[_Fields], None],
    ) -> None:
        super().__init__(request.parallel_tool_calls)
        self._toolbox, self._logprobs_of, self._keep = toolbox, logprobs_of, keep
        self._packs_reasoning = "reasoning.encrypted_content" in request.include
        # A client that asks for a summary shows nothing else, so it gets the reasoning there.
        has_summary = request.reasoning.summary not in (None, "none")
        self._part_types = {"text": "output_text", "reasoning": "summary_text" if has_summary else "reasoning_text"}
        self._numbers, self._unsent, self._sent = count(), list[_Fields](), list[_Fields]()  # log-probabilities
        choice = request.tool_choice
        given = {
            "tools": [each.given() for each in toolbox.listed],
            "tool_choice": choice if isinstance(choice, str) else choice.given(),
            "text": {"format": request.text.format.given(), "verbosity": request.text.verbosity},
            "reasoning": {
                "effort": request.reasoning.effort,
                "summary": request.reasoning.summary if has_summary else None,
            },
        }
        for name, each in given.items():
            check_size(name, each)
        self._id = f"resp_{secrets.token_hex(16)}"
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= given | {name: getattr(request, name) for name in _ECHOED}

    def begin(self, usage: Usage) -> Iterable[Event]:
        return [self._event(step, response=self._response("in_progress")) for step in ("created", "in_progress")]

    def add(self, piece: Completion, usage: Usage) -> Iterator[Event]:
        if piece.logprobs and not piece.reasoning_tokens:
            self._unsent += self._logprobs_of(piece)
        if piece.reasoning or (piece.tool_calls and not piece.text):
            self._unsent = []
        return super().add(piece, usage)

    def end(self, usage: Usage) -> Iterable[Event]:
        response = self._finished(usage)
        return [self._event(response["status"], response=response)]

    def fail(self, error: ApiError) -> Iterable[Event]:
        """Codex reads only the first, and OpenAI's packages raise only for an event with an `error`."""
        found = error.body["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        return [
            self._event("failed", response=self._response("failed", error={"code": code, "message": found["message"]})),
            {**found, "type": "error", "error": found, "sequence_number": next(self._numbers)},
        ]

    def keep_alive(self) -> Iterable[Event]:
        return () if self._last else [self._event("in_progress", response=self._response("in_progress"))]

    def _open(self, kind: Kind) -> Iterator[Event]:
        yield self._event("output_item.added", output_index=len(self._blocks), item=self._item(kind, "in_progress"))
        yield self._part_event(kind, "{part}.added", part=self._part(kind, ""))

    def _delta(self, kind: Kind, text: str) -> Iterator[Event]:
        logprobs, self._unsent = self._unsent, []
        self._sent += logprobs
        yield self._part_event(kind, "{text}.delta", delta=text, **({"logprobs": logprobs} if kind == "text" else {}))

    def _close(self, kind: Kind, text: str) -> Iterator[Event]:
        part, self._sent = self._part(kind, text), []
        item = self._item(kind, "incomplete" if self._is_cut else "completed") | {_PARTS[part["type"]][0]: [part]}
        if kind == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = packed(text)
        yield self._part_event(kind, "{text}.done", **{name: part[name] for name in part.keys() & {"text", "logprobs"}})
        yield self._part_event(kind, "{part}.done", part=part)
        yield self._done(item)

    def _call(self, call: ToolCall) -> Iterator[Event]:
        index, item = len(self._blocks), self._toolbox.item_for(**call["function"])
        prefix, field, events = _CALLS[item["type"]]
        item |= {"id": item_id(prefix, self._id, index), "call_id": f"call_{secrets.token_hex(12)}"}
        place = {"item_id": item["id"], "output_index": index}
        yield self._event("output_item.added", output_index=index, item=item | {field: "", "status": "in_progress"})
        yield self._event(f"{events}.delta", **place, delta=item[field])
        yield self._event(f"{events}.done", **place, name=item["name"], **{field: item[field]})
        yield self._done(item | {"status": "completed"})

    def _finished(self, usage: Usage) -> _Fields:
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        if self._is_cut:
            response = self._response("incomplete", usage=counts, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=counts, completed_at=int(time.time()))
        self._keep(response)
        return response

    def _response(self, status: str, **fields: Any) -> _Fields:
        unset = dict.fromkeys(["error", "incomplete_details", "usage"])
        return self._head | unset | {"status": status, "output": list(self._blocks)} | fields

    def _item_id(self, kind: Kind) -> str:
        return item_id("msg" if kind == "text" else "rs", self._id, len(self._blocks))

    def _item(self, kind: Kind, status: str) -> _Fields:
        own = {"type": "message", "role": "assistant"} if kind == "text" else {"type": "reasoning", "summary": []}
        return {"id": self._item_id(kind), **own, "status": status, "content": []}

    def _part(self, kind: Kind, text: str) -> _Fields:
        own = {"annotations": [], "logprobs": list(self._sent)} if kind == "text" else {}
        return {"type": self._part_types[kind], "text": text, **own}

    def _part_event(self, kind: Kind, step: str, **fields: Any) -> Event:
        listed, part, text = _PARTS[self._part_types[kind]]
        place = {"item_id": self._item_id(kind), "output_index": len(self._blocks), f"{listed}_index": 0}
        return self._event(step.format(part=part, text=text), **place, **fields)

    def _done(self, item: _Fields) -> Event:
        self._blocks.append(item)
        return self._event("output_item.done", output_index=len(self._blocks) - 1, item=item)

    def _event(self, step: str, **fields: Any) -> Event:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}
