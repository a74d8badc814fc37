"""Detecting how a model writes tool calls, by having its template write some."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardwise.frontend.chat import markers
from shardwise.frontend.chat.formats import Members, ToolCallFormat, ValueMarkers
from shardwise.frontend.chat.literals import read_literal
from shardwise.frontend.chat.markers import END, ID, INDEX, KEY, NAME, WORD, Incomplete, common_end, common_start
from shardwise.frontend.chat.probe import (
    ARGUMENTS,
    CONTENT,
    IDS,
    KEYS,
    NAMES,
    QUESTION,
    REASONING,
    TOOLS,
    VALUES,
    Probe,
    user,
)


def with_call_rules(probe: Probe) -> Probe:
    """With what the template needs of calls."""
    shows_tools = NAMES[1] in probe.whole([user(QUESTION)], tools=TOOLS, add_generation_prompt=True)
    known = probe.with_rules(shows_tools=shows_tools)
    tried: list[dict[str, Any]] = [{}, {"arguments_as_json": True}, {"no_content": None}, {"ids": "named"}]
    tried += [tried[1] | tried[2], tried[1] | tried[3]]
    written = [(each, each.written(ARGUMENTS)) for each in (known.with_rules(**rules) for rules in tried)]
    showing = [(each, text) for each, text in written if NAMES[0] in text]
    if not showing:
        return known
    # A template that expects JSON prints a dict as Python does, and one that expects a dict quotes JSON again.
    probe, _ = min(showing, key=lambda each: (VALUES[0] not in each[1], '\\"' in each[1], f"'{KEYS[0]}'" in each[1]))
    other_id = probe.call_message(ARGUMENTS)
    other_id["tool_calls"][0]["id"] = "call_0"
    return probe.with_rules(
        shows_calls=True,
        shows_all_calls=NAMES[1] in probe.written(ARGUMENTS, ARGUMENTS),
        takes_reasoning_with_content=bool(probe.written(ARGUMENTS, content=CONTENT, reasoning=REASONING)),
        ids=probe.history.ids if probe.after_question(other_id, tools=TOOLS) else "nine",
    )


def detect_call_format(probe: Probe) -> ToolCallFormat:
    """Its heads start at the question's end, and its closing runs to the text's end. Raises ValueError."""
    text = probe.written(ARGUMENTS)
    form = _object_format(text) or ToolCallFormat((), members=None if _json_span(text, 0) else _detect_members(probe))
    start, end = body_span(form, text, 0)
    form = replace(form, heads=(with_slots(text[:start]),), closing=with_slots(text[end:]))
    if form.keys is None and NAME not in form.heads[0]:
        raise ValueError("the name does not come first")
    if probe.history.shows_all_calls:
        text = probe.written(ARGUMENTS, ARGUMENTS)
        first_end = body_span(form, text, 0)[1]
        form = replace(form, between=with_slots(text[first_end : body_span(form, text, first_end)[0]]))
    return form


def with_slots(text: str) -> str:
    text = re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))
    return "".join(INDEX if each.isdigit() else each for each in markers.atoms(text))


def body_span(form: ToolCallFormat, text: str, after: int) -> tuple[int, int]:
    """Of the next call with `ARGUMENTS`."""
    if members := form.members:
        quote = members.quote or ""
        body = members.opening + KEY + members.string.before + f"{quote}{VALUES[0]}{quote}" + members.string.after
        start = text.index(body := body.replace(KEY, KEYS[0]), after)
        return start, start + len(body)
    found = _object_span(text, after) if form.keys is not None else _json_span(text, after)
    if found is None:
        raise ValueError("no call")
    return found[1:]


def _objects_around_key(text: str, after: int) -> list[tuple[Any, int, int]]:
    """Outermost first."""
    found, key = [], text.index(KEYS[0], after)
    for start in (place for place in range(after, key) if text[place] == "{"):
        with contextlib.suppress(ValueError, Incomplete):
            value, end = read_literal(text + END, start)
            found += [(value, start, end)] if end > key else []
    return found


def _json_span(text: str, after: int) -> tuple[Any, int, int] | None:
    objects = _objects_around_key(text, after)
    return next((each for each in objects if each[0] == ARGUMENTS and text[text.index(KEYS[0]) - 1] in "\"'"), None)


def _object_span(text: str, after: int) -> tuple[Any, int, int] | None:
    """The innermost object that has the name. Any around it are part of the markers."""
    objects = reversed(_objects_around_key(text, after))
    return next((each for each in objects if any(name in (*each[0], *each[0].values()) for name in NAMES)), None)


def _object_format(text: str) -> ToolCallFormat | None:
    if not (found := _object_span(text, 0)):
        return None
    call = found[0]
    if NAMES[0] in call:
        return ToolCallFormat((), keys=())
    [name_key, *_] = (key for key, value in call.items() if value == NAMES[0])
    [arguments_key, *_] = (key for key, value in call.items() if KEYS[0] in str(value))
    return ToolCallFormat((), keys=tuple(call), name_key=name_key, arguments_key=arguments_key)


def _detect_members(probe: Probe) -> Members:
    def parts(arguments: Mapping[str, Any]) -> list[str]:
        """What follows the name, cut at each key and value."""
        rest, found = probe.written(arguments), []
        rest = rest[rest.rindex(NAMES[0], 0, rest.index(min(arguments))) + len(NAMES[0]) :]
        for word in (str(each) for pair in arguments.items() for each in pair):
            found.append(rest[: rest.index(word)])
            rest = rest[rest.index(word) + len(word) :]
        return [re.sub("|".join(KEYS), KEY, each) for each in (*found, rest)]

    head, before, onward, _, last = parts({**ARGUMENTS, KEYS[1]: VALUES[1]})
    _, other_before, other_last = parts({KEYS[2]: VALUES[2]})
    after = common_start(onward, last)
    if KEY in after:  # what follows may begin the next key's tag, as it begins the call's closing
        after = after[: after.index(KEY) + 2]
    opening = common_end(head, onward[len(after) :])
    separator = onward[len(after) : len(onward) - len(opening)]
    other_after = other_last.removesuffix(last[len(after) :])
    reversed_keys = probe.written({KEYS[1]: VALUES[1], **ARGUMENTS})
    is_sorted = reversed_keys.find(KEYS[0]) < reversed_keys.find(KEYS[1])
    quote = before.removeprefix(other_before) if before.startswith(other_before) else ""
    if quote and after == quote + other_after:
        value = ValueMarkers(other_before, other_after)
        return Members(opening, value, value, separator, quote, is_sorted)
    other = ValueMarkers(_any_type(before, other_before), other_after)
    has_cdata = f"<![CDATA[<{VALUES[0]}" in probe.written({KEYS[0]: f"<{VALUES[0]}"})
    return Members(opening, ValueMarkers(before, after), other, separator, None, is_sorted, has_cdata)


def _any_type(of_string: str, of_number: str) -> str:
    """A word in which they differ names the type."""
    first, second = markers.atoms(of_string), markers.atoms(of_number)
    if len(first) != len(second):
        return of_number
    return "".join(
        WORD if a != b and b in ("number", "integer", "int") else b for a, b in zip(first, second, strict=True)
    )
