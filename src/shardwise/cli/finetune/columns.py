"""The usual names of columns. One that is left beside a text or a chat is honoured, refused, or reported as unused."""

import re
import reprlib
import shlex
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from shardwise.errors import InvalidArgument

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
MEDIA_FIELDS = tuple(
    kind + form + plural
    for kind in ("image", "img", "video", "audio")
    for form in ("", "_url", "_path", "_file", "_bytes", "_base64", "_data")
    for plural in ("", "s")
)
MASK_FIELDS = ("train_detail", "loss_mask", "loss_scale", "completion_mask", "assistant_masks", "segments")
# Whether to train on a line or a reply, as OpenAI, axolotl, ms-swift, TRL and others write it.
SWITCHES = ("weight", "train", "training", "label", "loss", "step_loss_mask")

# The columns that may hold each part of an example.
NAMES = {
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation", "chat"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "input": ("input",),
    "context": ("context",),
    "completion": ("completion", "output", "response", "answer", "reply", "assistant", "solution", "target"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "system": SYSTEM_FIELDS,
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools",),
    "train": ("train",),
}
PARTS = tuple(NAMES)

_OF_CHATS = ("messages", "tools", "chat_template", "chat_template_kwargs", *SYSTEM_FIELDS)
_REPLIES = ("completion", "output", "response", "reply", "assistant", "chosen")
_REFERENCES = ("answer", "target", "solution")  # beside a finished chat, these are what its reply was checked against
_CONTEXT = (
    *("prompt", "instruction", "input", "question", "query", "user", "context", "documents", "history"),
    *("conversation", "conversations", "tools", "functions", "tool_calls", "reasoning", "reasoning_content"),
    *("thinking", *SYSTEM_FIELDS),
)
_IGNORED_LABEL = -100
_LABELS = ("role", "from", "type")  # of a message, and no part of its text


@lru_cache(1024)
def folded(name: object) -> str:
    """A spreadsheet's "System Prompt" is system_prompt."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def is_empty(value: object) -> bool:
    return value in (None, "", [], {}) or (isinstance(value, str) and value.isspace())


def is_switched_off(entry: Mapping[str, Any], name: str) -> bool:
    """Of a line or a message."""
    values = {field: entry[field] for field in SWITCHES if entry.get(field) is not None}
    for field, value in values.items():
        if value not in (0, 1):
            raise InvalidArgument(f"The {field} of {name} must be one of 0, 1, false, true, not {reprlib.repr(value)}.")
    return not all(values.values())


def check_label(line: Mapping[str, Any]) -> None:
    if line.get("messages") is not None and type(label := line.get("label")) is not bool and _says_no(label):
        raise InvalidArgument(f"The label {label!r} may mark a bad reply or name a class. Write false, or remove it.")


def is_unwanted(line: Mapping[str, Any]) -> bool:
    return is_switched_off({field: line[field] for field in _switches_of(line)}, "the line")


def unused_fields(line: Mapping[str, Any], messages: list[dict[str, Any]] | None) -> list[str]:
    """Those that seem to be notes about the line. Raises for one that was plainly meant to be trained on."""
    is_finished = messages is not None and messages[-1]["role"] == "assistant"
    read = {*(_OF_CHATS if messages else ["text"]), *_switches_of(line)}
    place = "chat" if messages else "text"
    unused = []
    for field, value in line.items():
        if field in read or is_empty(value):
            continue
        name = folded(field)
        if name in MEDIA_FIELDS:
            raise InvalidArgument(f'The line has "{field}", and only text can be trained on. {_without(field)}')
        if name in SWITCHES and name != field and _says_no(value):
            raise InvalidArgument(f'"{field}" is not read. To leave the line out, write "{name}": false.')
        if name in MASK_FIELDS or (name == "labels" and isinstance(value, list) and _IGNORED_LABEL in value):
            raise InvalidArgument(f'"{field}" is not applied. Remove it, and mark a whole reply with "train": false.')
        if name in _REPLIES or (name in _REFERENCES and not is_finished):
            ending = (messages[-1]["content"] if is_finished else "") if messages else line["text"]
            is_included = all(_ends_with(ending, text) for text in [*_texts(value)][-1:])
        elif name in _CONTEXT:
            whole = "\n".join(_texts(messages or line["text"]))
            is_included = all(text in whole for text in _texts(value))
        else:
            unused.append(field)
            continue
        if not is_included:
            raise InvalidArgument(
                f'Only the {place} is trained on, so "{field}" ({reprlib.repr(value)}) would be lost. '
                f"Say which part of the example it is with --column. {_without(field)}"
            )
    return unused


def _without(field: str) -> str:
    return f"To train without it, give --ignore-column {shlex.quote(field)}."


def _says_no(value: object) -> bool:
    """Spreadsheets write it as text."""
    return value == 0 or (isinstance(value, str) and value.strip().lower() in ("false", "no", "0"))


def _switches_of(line: Mapping[str, Any]) -> list[str]:
    """A line's label or loss is more often a class or a measurement."""
    return [each for each in SWITCHES if each in line and (each not in ("label", "loss") or type(line[each]) is bool)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key not in _LABELS]
    if isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif value is not None and (text := str(value).strip()):
        yield text


def _ends_with(text: str, reply: str) -> bool:
    """Only markup may follow. A short reply, such as "B", could occur anywhere by chance."""
    _, found, rest = _without_tags(text).rpartition(_without_tags(reply) or " ")
    return bool(found) and not re.search(r"\w", rest)


def _without_tags(text: str) -> str:
    return re.sub(r"<[^<>\s]*>", "", text).strip()
