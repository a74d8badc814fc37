"""Splitting a reply by the `response_template` that came with the tokenizer, with transformers' parser."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.frontend.chat.formats import described_calls
from shardwise.frontend.chat.markers import SpecialTokens, visible
from shardwise.frontend.chat.parser import Delta, Trimmer
from shardwise.frontend.chat.probe import REASONING_FIELDS
from shardwise.frontend.chat.tool_call_parser import calls_in
from shardwise.frontend.chat.tools import Tool


class ResponseTemplateParser:
    """As `ReplyParser`. What the prompt wrote of the reply sets its state, and is not returned."""

    def __init__(
        self,
        declared: Mapping[str, Any],
        prompt: str,
        special: SpecialTokens,
        tools: Mapping[str, Tool],
        trims: bool,
        shows_special: bool = False,
    ) -> None:
        self._declared, self._special, self._tools, self._shows_special = declared, special, tools, shows_special
        self._parser = self._new_parser(prompt)
        self._reasoning, self._content = Trimmer(True), Trimmer(trims, keeps_indent=True)
        self._call = ""  # the text of the one that is open

    def __deepcopy__(self, memo: dict[int, Any]) -> "ResponseTemplateParser":
        other = copy.copy(self)
        other._parser, other._reasoning, other._content = copy.deepcopy((self._parser, self._reasoning, self._content))
        return other

    def _new_parser(self, prompt: str) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        return ResponseParser(dict(self._declared), prefix=prompt)

    def add(self, text: str, finish_reason: str | None) -> Delta:
        delta = Delta()
        # A failure loses the events of its piece, so a call's end must not share one with the text before it.
        for piece in text if self._tools or "tool_calls" in self._declared["fields"] else [text]:
            try:
                self._take(self._parser.feed(self._special.spelled(piece)), delta)
            except (ValueError, RecursionError):  # a malformed call
                self._give_up_call(delta)
                self._parser = self._new_parser("")
        if finish_reason and not (finish_reason == "length" and self._call):
            with contextlib.suppress(ValueError, RecursionError):
                self._take(self._parser.finalize()[1], delta)
        if finish_reason:
            self._give_up_call(delta)
        return delta

    def _take(self, events: Iterable[Mapping[str, Any]], delta: Delta) -> None:
        for event in events:
            name, kind, text = event["field"], event["type"], event.get("text", "")
            if name == "tool_calls":
                self._call += text
                if kind == "region_close":
                    self._close_call(event["value"], delta)
            elif name in REASONING_FIELDS:
                delta.reasoning += self._reasoning.add(self._visible(text))
            else:
                delta.content += self._content.add(self._visible(text))
            if kind == "region_close" and (name in REASONING_FIELDS or name == "tool_calls"):
                self._content.pause()

    def _close_call(self, value: Any, delta: Delta) -> None:
        try:
            calls = calls_in(value, self._tools, described_calls(self._special))
        except ValueError:
            self._give_up_call(delta)
            return
        for call in calls:
            delta.add_call(self._tools[call["name"]].called_with(call["arguments"]))
        self._call = ""

    def _give_up_call(self, delta: Delta) -> None:
        delta.content += self._content.add(self._visible(self._call))
        self._call = ""

    def _visible(self, text: str) -> str:
        return visible(text if self._shows_special else self._special.coded(text))
