"""Fitting a chat's earlier messages to what a template accepts. They come in OpenAI's shape or transformers'."""

import contextlib
import hashlib
import json
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from shardwise.errors import InvalidArgument
from shardwise.frontend.chat.formats import HistoryRules
from shardwise.frontend.chat.probe import REASONING_FIELDS

Message = dict[str, Any]
_EXAMPLE = '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
_INSTRUCTION = "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}"


def fitted(
    messages: Sequence[Message],
    history: HistoryRules,
    name: str,
    instruction: str = "",
    escape: Callable[[Message], Message] = dict,
) -> list[Message]:
    """`instruction` is for the system message."""
    fit = _with_ids([escape(_tidied(each, name)) for each in messages], history)
    if not history.shows_calls:
        runs = groupby(fit, lambda message: message["role"] == "tool")  # roles may have to alternate
        fit = [each for is_tool, run in runs for each in ([_results(list(run))] if is_tool else map(_as_text, run))]
    elif not history.shows_all_calls:
        fit = list(_one_call_each(fit))
    fit = [_for_template(each, history) if "tool_calls" in each else each for each in fit]
    if history.needs_reasoning:
        fit = [dict.fromkeys(REASONING_FIELDS, "") | each if each["role"] == "assistant" else each for each in fit]
    if instruction:
        system = fit.pop(0) if fit[0]["role"] == "system" else {"role": "system", "content": ""}
        fit.insert(0, system | {"content": _joined(system["content"], instruction)})
    places = [index for index, each in enumerate(fit) if each["role"] == "system"]
    shows_first = history.shows_system and (history.shows_system_in_any_turn or fit[-1]["role"] == "user")
    is_shown = not places or (shows_first and (history.shows_later_system or places == [0]))
    return fit if is_shown else alternating(fit, keeps_first_system=shows_first)


def with_calls_as_text(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], shows_system: bool
) -> list[Message]:
    """As a chat is shown to a model whose template has no calls."""
    instruction = describe_tools(tools, _EXAMPLE) if tools else ""
    return fitted(messages, HistoryRules(shows_system=shows_system), "The chat", instruction)


def describe_tools(tools: Sequence[Mapping[str, Any]], example: str) -> str:
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
    return _INSTRUCTION.format(tools=listed, example=example)


def alternating(messages: Sequence[Message], keeps_first_system: bool = False) -> list[Message]:
    """With system messages as the user's, and neighbours of one role joined."""
    merged: list[Message] = []
    for index, each in enumerate(messages):
        is_kept = keeps_first_system and (not index or merged[-1]["role"] == "system")
        each = each | {"role": "user"} if each["role"] == "system" and not is_kept else each
        if merged and merged[-1]["role"] == each["role"] != "tool" and "tool_calls" not in merged[-1]:
            each = merged[-1] | each | {"content": _joined(merged.pop()["content"], "", each["content"], gap=True)}
        merged.append(each)
    return merged


def _tidied(given: Message, name: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = given.get("content") or ""
    if reasoning := next((message[key] for key in REASONING_FIELDS if isinstance(message.get(key), str)), None):
        message |= dict.fromkeys(REASONING_FIELDS, reasoning)  # each template reads its own
    if message.pop("tool_calls", None):
        message["tool_calls"] = [_tidied_call(each, name) for each in _calls_of(given)]
    return message


def unparsed_arguments(messages: Sequence[Message]) -> str:
    functions = (_function_of(call) for each in messages for call in _calls_of(each))
    return "".join(text for each in functions if isinstance(text := each.get("arguments"), str))


def _calls_of(message: Message) -> Sequence[Any]:
    calls = message.get("tool_calls") or []
    return calls if isinstance(calls, list | tuple) else [calls]


def _function_of(call: Any) -> Mapping[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _tidied_call(call: Any, name: str) -> Message:
    function = _function_of(call)
    if not isinstance(function.get("name"), str):
        raise InvalidArgument(f"{name} has a tool call without a function's name: {reprlib.repr(call)}.")
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(given)
    # The model must see what it wrote, to understand the tool's complaint, and templates loop over a dict.
    arguments = dict(arguments) if isinstance(arguments, Mapping) else {"invalid_arguments": given}
    others = call if "function" in call else {"id": call.get("id")}
    return {**others, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _with_ids(messages: list[Message], history: HistoryRules) -> list[Message]:
    """Gives each call an id that the template takes, and each result the id and the name of its call."""
    unanswered: dict[str, Message] = {}
    count = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered = {}
        for call in message.get("tool_calls", ()):
            given = str(call.get("id") or f"call_{count}")
            unanswered[given if given not in unanswered else f"{given}_{count}"] = call
            call["id"] = (
                f"functions.{call['function']['name']}:{count}" if history.ids == "named" else _id(given, history)
            )
            count += 1
        if message["role"] == "tool":
            given = str(message.get("tool_call_id") or "")
            given = given if given in unanswered else next(iter(unanswered), given)
            call = unanswered.pop(given, None)
            message["tool_call_id"] = call["id"] if call else _id(given, history)
            if call:
                message.setdefault("name", call["function"]["name"])
    return messages


def _id(given: str, history: HistoryRules) -> str:
    if history.ids != "nine" or re.fullmatch("[a-zA-Z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each followed by its result."""
    waiting: list[Message] = []
    results: dict[str, list[Message]] = {}
    for message in [*messages, {"role": ""}]:
        if waiting and message["role"] == "tool":
            results.setdefault(message["tool_call_id"], []).append(message)
            continue
        for each in waiting:
            yield from (each, *results.pop(each["tool_calls"][0]["id"], ()))
        yield from (each for strays in results.values() for each in strays)
        results, calls = {}, message.get("tool_calls", ())
        bare = {"role": "assistant", "content": ""}
        waiting = [(bare if index else message) | {"tool_calls": [call]} for index, call in enumerate(calls)]
        if message["role"] and not calls:
            yield message


def _for_template(message: Message, history: HistoryRules) -> Message:
    if history.arguments_as_json:
        for function in (each["function"] for each in message["tool_calls"]):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if not history.takes_reasoning_with_content and message.get("reasoning") and message["content"]:
        content = message["content"]
        said = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
        return message | dict.fromkeys(REASONING_FIELDS, f"{message['reasoning']}\n{said}") | {"content": ""}
    return message | {"content": message["content"] or history.no_content}


def _results(messages: Sequence[Message]) -> Message:
    parts = (part for each in messages for part in ("<tool_response>", each["content"], "</tool_response>"))
    return {"role": "user", "content": _joined(*parts)}


def _as_text(message: Message) -> Message:
    calls = [json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ())]
    if not calls:
        return message
    texts = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return {"role": message["role"], "content": _joined(message["content"], *texts)}


def _joined(*contents: Any, gap: bool = False) -> list[Any]:
    """As parts, which `shaped` puts on lines of their own. With `gap`, an empty text is an empty line."""
    listed = (
        [{"type": "text", "text": each}] if isinstance(each, str) else each or [] for each in contents if each or gap
    )
    return [part for parts in listed for part in parts]
