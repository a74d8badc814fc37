"""From a request to /v1/responses, with what it refers to in the store, to a prompt."""

import json
from bisect import bisect_left
from functools import cache, partial
from typing import Any

from pydantic import TypeAdapter

from shardwise.errors import InvalidArgument
from shardwise.frontend.inputs.prompts import Encoded
from shardwise.server import limits
from shardwise.server.api_error import ApiError, is_too_long
from shardwise.server.chat import ChatInput, logprobs_of
from shardwise.server.generation import Generation
from shardwise.server.generator import Generator
from shardwise.server.responses.request import Item, ResponsesRequest
from shardwise.server.responses.store import ResponseStore, Stored, not_stored, response_id_of
from shardwise.server.responses.tools import Toolbox
from shardwise.server.responses.writer import ResponseWriter
from shardwise.server.schemas import check_size

_ITEMS = TypeAdapter(list[Item])


class ResponseInput:
    def __init__(self, store: ResponseStore, request: ResponsesRequest, generator: Generator) -> None:
        self._store, self._request, self._generator = store, request, generator
        self._items = self._earlier_items() + self._own_items()
        if len(self._items) > limits.MESSAGES:
            raise ApiError(400, f"The conversation is over the limit of {limits.MESSAGES:,} items.", "input")
        self._toolbox = Toolbox([*request.tools, *(tool for item in self._items for tool in item.tools)])

    def count_tokens(self) -> int:
        if self._request.truncation == "auto":
            return len(self._fitted()[1].ids)
        return self._chat(self._items).count_tokens()

    def generation(self, model: str) -> Generation:
        request = self._request
        check_size("metadata", request.metadata)
        chat, prompt, items = self._fitted()
        kept = json.dumps([each.given() for each in items]) if request.store else ""

        def keep(response: dict[str, Any]) -> None:
            if request.store:
                self._store.put(response["id"], Stored(kept, json.dumps(response)))

        logprobs = partial(logprobs_of, self._generator, prompt, top=request.top_logprobs)
        writer = ResponseWriter(request, model, self._toolbox, logprobs, keep)
        return chat.generation(prompt, writer, needs_each_token=True)

    def _earlier_items(self) -> list[Item]:
        if (key := self._request.previous_response_id) is None:
            return []
        if (stored := self._store.get(key)) is None:
            raise not_stored(400, f"Previous response {key!r}", "previous_response_id", "previous_response_not_found")
        return _ITEMS.validate_python([*json.loads(stored.input), *stored.output])

    def _own_items(self) -> list[Item]:
        if isinstance(given := self._request.input, str):
            return [Item(type="message", role="user", content=given)]

        @cache
        def output_of(key: str) -> dict[str, Any]:
            return {each["id"]: each for each in stored.output} if (stored := self._store.get(key)) else {}

        def found(index: int, key: str) -> Item:
            # Each only once, or a short request could stand for gigabytes.
            if (item := output_of(response_id_of(key)).pop(key, None)) is None:
                raise not_stored(404, f"The item {key[:100]!r}, unless it is repeated,", f"input.{index}.id")
            return Item.model_validate(item)

        return [found(index, each.id) if each.type == "item_reference" else each for index, each in enumerate(given)]

    def _chat(self, items: list[Item]) -> ChatInput:
        return ChatInput(self._generator, self._request.as_chat(items, self._toolbox), "input")

    def _fitted(self) -> tuple[ChatInput, Encoded, list[Item]]:
        """With truncation, the oldest turns are dropped whole until the reply has room. Instructions stay."""
        items, request, context = self._items, self._request, self._generator.max_context
        room = min(request.max_output_tokens or context, context // 4)

        def from_turn(start: int) -> list[Item]:
            return [each for each in items[:start] if each.role in ("system", "developer")] + items[start:]

        def fits(start: int) -> bool:
            try:
                return len(self._chat(from_turn(start)).prompt().ids) + room <= context
            except InvalidArgument as error:
                if is_too_long(error):
                    return False
                raise

        turns = [index for index, each in enumerate(items) if (each.type, each.role) == ("message", "user")]
        if request.truncation == "auto" and turns and not fits(0):
            items = from_turn(turns[bisect_left(turns, True, hi=len(turns) - 1, key=fits)])
        return (chat := self._chat(items)), chat.prompt(), items
