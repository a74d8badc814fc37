"""Rendering messages of known words, to see what a template writes around them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwise.frontend.chat.formats import HistoryRules
from shardwise.frontend.chat.markers import SpecialTokens
from shardwise.frontend.chat.template import Template

QUESTION, NEXT, SYSTEM, CONTENT, REASONING, RESULT = "zqask", "zqnext", "zqsystem", "zqcontent", "zqthought", "zqresult"
NAMES, KEYS, VALUES = ("zqfirst", "zqsecond"), ("zqkeya", "zqkeyb", "zqkeyc"), ("zqvala", "zqvalb", 7355)
ARGUMENTS = {KEYS[0]: VALUES[0]}
IDS = ("zqid0000a", "zqid0000b")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
Message = Mapping[str, Any]

_PROPERTIES = {
    key: {"type": kind, "description": "A value."}
    for key, kind in zip(KEYS, ("string", "string", "integer"), strict=True)
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def assistant(content: Any = CONTENT, reasoning: str | None = None, **more: Any) -> dict[str, Any]:
    thinking = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
    return {"role": "assistant", "content": content, **thinking, **more}


@dataclass(frozen=True)
class Probe:
    template: Template
    special: SpecialTokens
    history: HistoryRules

    def with_rules(self, **rules: Any) -> "Probe":
        return replace(self, history=replace(self.history, **rules))

    def whole(self, messages: Sequence[Message], **options: Any) -> str:
        """Empty if the template refuses them."""
        if self.history.needs_reasoning:
            messages = [{**dict.fromkeys(REASONING_FIELDS, ""), **each} for each in messages]
        if self.history.needs_parts:
            messages = [
                {**each, "content": [{"type": "text", "text": each["content"]}]}
                if isinstance(each["content"], str)
                else each
                for each in messages
            ]
        try:
            return self.template.render(messages, **{"tools": [] if self.history.needs_tools else None} | options)
        except Exception:  # a template may raise anything
            return ""

    def after_question(self, *messages: Message, **options: Any) -> str:
        """Coded."""
        return self.special.coded(self.whole([user(QUESTION), *messages], **options).rpartition(QUESTION)[2])

    def call_message(
        self, *arguments: Mapping[str, Any], content: str = "", reasoning: str | None = None
    ) -> dict[str, Any]:
        calls = [
            {
                "id": f"functions.{NAMES[index]}:{index}" if self.history.ids == "named" else IDS[index],
                "type": "function",
                "function": {
                    "name": NAMES[index],
                    "arguments": json.dumps(each) if self.history.arguments_as_json else dict(each),
                },
            }
            for index, each in enumerate(arguments)
        ]
        return assistant(content or self.history.no_content, reasoning, tool_calls=calls)

    def written(self, *arguments: Mapping[str, Any], content: str = "", reasoning: str | None = None) -> str:
        return self.after_question(self.call_message(*arguments, content=content, reasoning=reasoning), tools=TOOLS)

    def answered(self) -> str:
        message = self.call_message(ARGUMENTS)
        result = {"role": "tool", "content": RESULT, "name": NAMES[0], "tool_call_id": message["tool_calls"][0]["id"]}
        return self.after_question(message, result, tools=TOOLS)
