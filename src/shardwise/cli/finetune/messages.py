"""The ways in which data sets spell a list of messages, ShareGPT's among them."""

import ast
import json
import re
import reprlib
from typing import Any

from shardwise.cli.finetune.columns import SWITCHES, folded
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.chat.history import Message
from shardwise.frontend.chat.probe import REASONING_FIELDS

_CALL = "function_call"  # ShareGPT's role for a reply that is a tool call
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result"),
    "ipython": ("ipython",),
    _CALL: (_CALL, "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_OTHER_KEYS = {"role": ("from", "speaker"), "content": ("value", "text")}
_KEYS = {"role", "content", "from", "speaker", "value", "text", "tool_calls", _CALL, *REASONING_FIELDS, *SWITCHES}
_SAVED_CHAT = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["'])(?=.*?["'](content|value)["']\s*:)""",
    re.IGNORECASE | re.DOTALL,
)
# `datasets` writes a list to CSV as NumPy prints it, with no commas between the items.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+(?=\{)""")


def read_messages(value: Any, name: str) -> list[Message]:
    """With the keys "role" and "content", and the roles that templates know."""
    listed = decoded(value, name)
    if isinstance(listed, list) and all(isinstance(each, str) for each in listed):  # the user and the assistant in turn
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(listed)]
    return list(map(_respelled, objects(listed, name, '{"role": "user", "content": "Hi"}')))


def as_messages(value: Any) -> list[Message] | None:
    """Of a prompt or a reply. None if it is plain text."""
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, str) and not _SAVED_CHAT.match(value):
        return None
    if not isinstance(value, str | list):
        return None
    name = "A prompt or reply that is not a string"
    return read_messages(objects(value, name, '{"role": "user", "content": "Hi"}'), name)


def read_history(value: Any) -> list[Message]:
    """Alpaca's is a list of pairs."""
    listed = decoded(value or [], "history")
    if isinstance(listed, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in listed):
        return read_messages([text for pair in listed for text in pair], "history")
    return read_messages(listed, "history")


def objects(value: Any, name: str, example: str) -> list[dict[str, Any]]:
    listed = decoded(value, name)
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise InvalidArgument(f"{name} must be a list such as [{example}], not {reprlib.repr(value)}.")
    return listed


def decoded(value: Any, name: str) -> Any:
    """Tables keep a nested value as a string of JSON, or in Python's notation if pandas wrote them."""
    if not isinstance(value, str):
        return value
    with explained(f"{name} cannot be the string {reprlib.repr(value)}, which is not JSON", InvalidArgument):
        if not re.match(r"\[*\{?'", value):
            return json.loads(value)
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, ", value))


def _respelled(given: dict[str, Any]) -> Message:
    message = {
        folded(key) if folded(key) in _KEYS and folded(key) not in given else key: value
        for key, value in given.items()
        if value is not None
    }
    is_usual = "role" in message and ("tool_calls" in message or _CALL in message)
    for key, others in _OTHER_KEYS.items():
        if key not in message and not is_usual and (other := next((each for each in others if each in message), None)):
            message[key] = message.pop(other)
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(folded(role), role)
    if message.get("role") == _CALL:
        message |= {"role": "assistant", _CALL: message.pop("content", "")}
    if _CALL in message:
        if message.get("tool_calls"):
            raise InvalidArgument("A message has both function_call and tool_calls. Remove one.")
        calls = decoded(message.pop(_CALL), _CALL)
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    return message
