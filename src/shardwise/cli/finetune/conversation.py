"""A line's chat, from the forms in which people save one to the form that templates expect."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.cli.finetune.columns import MASK_FIELDS, MEDIA_FIELDS, SWITCHES, SYSTEM_FIELDS, is_switched_off
from shardwise.cli.finetune.messages import decoded, objects
from shardwise.errors import InvalidArgument, check_choice
from shardwise.frontend.chat.history import Message
from shardwise.frontend.chat.parts import read_parts, shaped

_ROLES = ("system", "user", "assistant", "tool", "ipython")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]]
    template_options: dict[str, Any]

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in each for each in self.messages)


def read_chat(line: Mapping[str, Any]) -> Conversation:
    messages = [_message(each, f"Message {number}") for number, each in enumerate(line["messages"], 1)]
    for field in (field for field in SYSTEM_FIELDS if line.get(field)):
        system = _message({"role": "system", "content": line[field]}, f'"{field}"')
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"].strip() != system["content"].strip():
            raise InvalidArgument(f'"{field}" differs from the chat\'s own system message. Remove one of them.')
    if not any(map(is_reply, messages[1:])):
        raise InvalidArgument("The chat has no reply of the assistant to train on. Add one, or remove the line.")
    tools = objects(line.get("tools") or [], "tools", '{"type": "function", "function": {"name": "add"}}')
    options = decoded(line.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise InvalidArgument(f"chat_template_kwargs must be an object, not {reprlib.repr(options)}.")
    if line.get("chat_template"):
        raise InvalidArgument("A line cannot have its own chat_template. Remove it, and give --chat-template.")
    return Conversation(messages, [_with_function(each, "A tool") for each in tools], _without_nulls(options))


def is_reply(message: Message) -> bool:
    """Whether it is trained on."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _message(given: Message, name: str) -> Message:
    message = _without_nulls(given)
    check_choice(f"The role of {name.lower()}", message.get("role"), _ROLES)
    _settle_weight(message, name)
    if media := next((field for field in MEDIA_FIELDS if message.get(field)), None):
        raise InvalidArgument(f'{name} has "{media}", and only text can be trained on. Remove it.')
    example = '{"function": {"name": "add", "arguments": {"a": 1}}}'
    if calls := objects(message.pop("tool_calls", None) or [], "tool_calls", example):
        message = {"content": ""} | message | {"tool_calls": list(map(_call, calls))}
    if message["role"] == "tool" and _is_data(message.get("content")):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    if not isinstance(message.get("content"), str | list):
        raise InvalidArgument(f"{name} needs a content that is text, not {reprlib.repr(message.get('content'))}.")
    messages, images = read_parts([message], name)
    if images:
        raise InvalidArgument(f"{name} has an image, and only text can be trained on. Remove it.")
    return shaped(messages)[0]


def _settle_weight(message: Message, name: str) -> None:
    """Whichever way the message says that it is not to be trained, it then has a weight of 0."""
    if mask := next((field for field in MASK_FIELDS if field in message), None):
        raise InvalidArgument(f'{name} has "{mask}", which is not applied. Mark a whole reply with "train": false.')
    content = message.get("content")
    parts = content if isinstance(content, list) and not _is_data(content) else []
    if switch := next((field for part in parts for field in SWITCHES if part.get(field) not in (None, 1)), None):
        raise InvalidArgument(f'A part of {name.lower()} has "{switch}", which only a whole reply can have.')
    asked = next((field for field in ("train", "training", "loss") if message.get(field) == 1), None)
    if is_switched_off(message, name.lower()) or message.get("masked") or message.get("mask"):
        message["weight"] = 0
    elif asked and message["role"] != "assistant":
        raise InvalidArgument(f'{name} has "{asked}": true, but only replies are trained. Use a "text" line for that.')


def _is_data(result: object) -> bool:
    """A tool's result that was saved as it came, and not as text or as parts."""
    if isinstance(result, list):
        return not result or not all(isinstance(part, dict) and part.get("type") == "text" for part in result)
    return not isinstance(result, str | None)


def _call(given: dict[str, Any]) -> dict[str, Any]:
    call = _with_function(given, "A tool call")
    function = call["function"]
    saved = function.pop("arguments", None) or function.pop("parameters", None) or function.pop("args", None)
    arguments = decoded(saved or {}, "A tool call's arguments")
    if not isinstance(arguments, dict):
        raise InvalidArgument(f"A tool call's arguments must be an object, not {reprlib.repr(arguments)}.")
    return call | {"function": {"name": function["name"], "arguments": arguments}}


def _with_function(given: dict[str, Any], name: str) -> dict[str, Any]:
    """In OpenAI's wrapping, which some data sets leave out."""
    entry = _without_nulls(given)
    if "function" not in entry:
        entry = {key: entry.pop(key) for key in ("id", "type") if key in entry} | {"function": entry}
    if not isinstance(entry["function"], dict) or not isinstance(entry["function"].get("name"), str):
        raise InvalidArgument(f"{name} needs a function with a name, not {reprlib.repr(given)}.")
    return {"type": "function"} | entry | {"function": _without_nulls(entry["function"])}


def _without_nulls(entry: dict[str, Any]) -> dict[str, Any]:
    """Tables give every row every field, and templates ask only whether a field is there."""
    return {key: value for key, value in entry.items() if value is not None}
