"""Reading tool calls from coded text. Readers raise ValueError at what is no call, and Incomplete at the text's end."""

import contextlib
import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.frontend.chat.formats import Members, ToolCallFormat
from shardwise.frontend.chat.literals import read_literal, unescaped, whole_literal
from shardwise.frontend.chat.markers import (
    END,
    KEY,
    NAME,
    Incomplete,
    NoCall,
    after_space,
    any_start_of,
    give_up_if_long,
    is_distinct,
    match,
    pattern,
    pieces,
)
from shardwise.frontend.chat.tools import CalledFunction, Schema, Tool

Calls = tuple[list[CalledFunction], int]  # and where they end
_FENCE = re.compile(rf"(?:{pattern('```')}\w{{0,16}}\s{{0,64}})?")
_BARE_KEY = r"([\w$@][\w$@ .-]{0,255}?|\Z)"
_NOTHING = "(?!)"
_DEEPEST = 50


class ToolCallParser:
    """Of one format. Its heads may lack their first markers, as models often leave them out."""

    def __init__(self, form: ToolCallFormat) -> None:
        self._form = form
        heads = list(dict.fromkeys(form.heads))
        self._heads = [re.compile(self._head(each, is_amid_text=False)) for each in heads]
        self.opening = "|".join(self._head(each, is_amid_text=True) for each in heads)  # a pattern
        self.is_bare = form.follows_prose and set(self.opening.split("|")) == {_NOTHING}
        if self.is_bare:
            self.opening = pattern(heads[0].strip() + "{" * (form.keys is not None))
        self._opening = re.compile(self.opening)
        between = ";" if form.between is None and form.keys else form.between  # as Llama 3 joins its calls
        self._between = re.compile(_NOTHING if between is None else self._pattern(between))
        self._closing = re.compile(any_start_of(form.closing))
        closers = [each.strip() for text in (form.closing, form.between or "") for each in pieces(text.strip())[:1]]
        closer = "|".join(map(pattern, closers)) or _NOTHING
        self._closer = re.compile(rf"\s*+(?:{closer})")
        self._members = form.members and _MemberParser(form.members, closer)

    def _pattern(self, marker: str) -> str:
        return r"\s{0,64}+" + pattern(marker.strip(), NAME * (self._form.keys is None))

    def _head(self, head: str, is_amid_text: bool) -> str:
        parts = pieces(head.strip())
        places = [i for i, each in enumerate(parts) if (NAME in each if self._form.keys is None else True)]
        core = "".join(parts[places[-1] :]) if places else ""
        if is_amid_text and not is_distinct(core.partition(NAME)[0]):
            return _NOTHING
        optional = ""
        for each in parts[: places[-1]] if places else ():
            if optional or not (is_amid_text and each.startswith(NAME)):
                optional = rf"(?:{optional}{pattern(each.strip())}\s{{0,64}}+)?"
        is_named = self._form.keys is None and not is_amid_text
        return optional + pattern(core, NAME * is_named)

    def opens(self, text: str, start: int) -> bool:
        """Whether a marker begins here that tells a call from a mention."""
        return bool(self._opening.match(text, start))

    def read(self, text: str, start: int, tools: Mapping[str, Tool], is_cut: bool) -> Calls:
        """The calls that follow each other from here. `is_cut` if the reply did not end by itself."""
        for head in self._heads:
            with contextlib.suppress(ValueError):
                if found := match(head, text, start):
                    calls, end = self._body(text, found, tools, is_cut)
                    break
        else:
            raise ValueError("no call")
        with contextlib.suppress(ValueError, NoCall):
            while found := match(self._between, text, end):
                try:
                    more, end = self._body(text, found, tools, is_cut)
                except Incomplete:
                    if not text.endswith(END):
                        raise
                    break
                calls += more
        closing = match(self._closing, text, end)
        return calls, closing.end() if closing else end

    def _body(self, text: str, head: re.Match[str], tools: Mapping[str, Tool], is_cut: bool) -> Calls:
        if self._form.keys is not None:
            value, end = _read_json(text, head.end())
            return calls_in(value, tools, self._form), end
        if (name := head[1]) not in tools:
            raise ValueError("no such tool")
        first = text[after_space(text, head.end())]
        if first in "{`" or not (self._members or first == END or match(self._closer, text, head.end())):
            arguments, end = _read_json(text, head.end())
        else:
            schema = Schema(tools[name].parameters, [tools[name].parameters])
            arguments, end = self._members.read(text, head.end(), schema) if self._members else ({}, head.end())
            if not match(self._closer, text, end) and (is_cut or text[after_space(text, end)] != END):
                give_up_if_long(head.end(), end)
                raise ValueError("no closing")
        return [{"name": name, "arguments": _as_object(arguments)}], end


def _read_json(text: str, start: int) -> tuple[Any, int]:
    """It may be in a code fence."""
    start = after_space(text, start)
    fence = match(_FENCE, text, start)
    value, end = read_literal(text, fence.end() if fence else start)
    if fence and fence[0] and (closing := match(re.compile(r"\s*+" + pattern("```")), text, end)):
        end = closing.end()
    return value, end


def calls_in(value: Any, tools: Mapping[str, Tool], form: ToolCallFormat) -> list[CalledFunction]:
    """Those of a JSON object, or of a list of them."""
    calls: list[CalledFunction] = []
    for each in value if isinstance(value, list) and value else [value]:
        if not isinstance(each, dict):
            raise ValueError("no object")
        call = each["function"] if isinstance(each.get("function"), dict) else each
        if form.keys == () and len(call) == 1 and next(iter(call)) in tools:
            [(name, arguments)] = call.items()
        else:
            keys = [key for key in (form.arguments_key, "arguments", "parameters") if key in call]
            name, arguments = call.get(form.name_key, call.get("name")), call[keys[0]] if keys else None
            if not keys and call.keys() - {form.name_key, "name", "id", "type", *(form.keys or ())}:
                raise ValueError("data that happens to have a name")
        if not isinstance(name, str) or name not in tools:
            raise ValueError("no such tool")
        calls.append({"name": name, "arguments": _as_object(arguments)})
    return calls


def _as_object(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        arguments = whole_literal(arguments.strip() or "{}")
    if not isinstance(arguments, dict | None):
        raise ValueError("arguments are no object")
    return arguments or {}


class _MemberParser:
    def __init__(self, members: Members, closer: str) -> None:
        self._members = members
        key = pattern(members.opening.lstrip() + KEY, KEY) if members.opening.strip() else _BARE_KEY
        start = rf"\s*+(?:{pattern(members.separator.strip())})?\s*+{key}"
        self._keys = [
            (re.compile(start + pattern(each.before.rstrip()) + r"(?:\r?\n)?" * ("\n" in each.before[-1:])), each)
            for each in (members.string, members.other)
        ]
        self._onward = re.compile("|".join([rf"\s*+(?:{closer})", *(each.pattern for each, _ in self._keys)]))
        self._flat_until = 0  # nested tags that failed were read up to here; trying them again would be exponential

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        pairs, end = copy.copy(self)._pairs(text, start, schema, 0)
        return dict(pairs), end

    def _pairs(self, text: str, start: int, schema: Schema, depth: int) -> tuple[list[tuple[str, Any]], int]:
        pairs, place = [], start
        while key := self._key(text, place):
            found, after, is_string = key
            of_value = schema.of_items if depth and "array" in schema.types else schema.of_key(found[1])
            after = after.replace(KEY, found[1])
            if self._members.quote is not None:
                try:
                    value, place = self._literal(text, found.end(), after)
                except ValueError:
                    give_up_if_long(start, place)
                    raise
            elif nested := self._nested(text, found.end(), after, of_value, depth):
                value, place = nested
            else:
                value, place = self._raw(text, found.end(), after, depth)
                value = value if is_string and not of_value.types else of_value.typed(value)
            pairs.append((found[1], value))
        return pairs, place

    def _key(self, text: str, place: int) -> tuple[re.Match[str], str, bool] | None:
        """Its match, what closes its value, and whether the markers say that this is a string."""
        for compiled, value in self._keys:
            if (found := match(compiled, text, place)) and not (self._members.repeats_key and found[1][0] == "/"):
                return found, value.after, value != self._members.other
        return None

    def _literal(self, text: str, start: int, after: str) -> tuple[Any, int]:
        quote, closing = self._members.quote or "", re.compile(rf"\s*+{pattern(after.strip())}")
        start = after_space(text, start)
        if text[start] in "\"'":  # some templates, and so their models, don't escape the quotes in a string
            ends = re.compile(rf"(?<!\\)(?:\\\\)*{text[start]}").finditer(text, start + 1)
            value, end = self._up_to(text, start, ((each.end(), each.end()) for each in ends), closing)
            return unescaped(value), end
        value, end = read_literal(text, start, "" if quote in "\"'" else quote)
        if not after.strip():
            return value, end
        if not (found := match(closing, text, end)):
            raise ValueError("no closing")
        return value, found.end()

    def _raw(self, text: str, start: int, after: str, depth: int) -> tuple[str, int]:
        """Its closing may be part of it, where no key or end follows. The template's own line break is not."""
        core = after.strip()
        ends = re.compile(re.escape(core) if core else "\n|(?=\\S)").finditer(text, start)
        value, end = self._up_to(text, start, (each.span() for each in ends), None, checks=not depth)
        value = value.removesuffix(after[: len(after) - len(after.lstrip())] if core else "")
        is_wrapped = self._members.has_cdata and value.startswith("<![CDATA[") and value.endswith("]]>")
        return value[9:-3] if is_wrapped else value, end

    def _up_to(
        self,
        text: str,
        start: int,
        ends: Iterable[tuple[int, int]],
        closing: re.Pattern[str] | None,
        checks: bool = True,
    ) -> tuple[str, int]:
        for stop, end in ends:
            found = match(closing, text, end) if closing else None
            end = found.end() if found else end
            if not checks or match(self._onward, text, end) or text[after_space(text, end)] == END:
                return text[start:stop], end
        raise Incomplete

    def _nested(self, text: str, start: int, after: str, schema: Schema, depth: int) -> tuple[Any, int] | None:
        """Where a key is its value's tag, lists and objects are tags within tags."""
        if not self._members.repeats_key or schema.types == {"string"} or depth > _DEEPEST or start < self._flat_until:
            return None
        pairs, end = self._pairs(text, start, schema, depth + 1)
        if not pairs or not (found := match(re.compile(rf"\s*+{pattern(after.strip())}"), text, end)):
            self._flat_until = max(self._flat_until, end)
            return None
        is_list = "array" in schema.types or (not schema.types and all(key == "item" for key, _ in pairs))
        return [value for _, value in pairs] if is_list else dict(pairs), found.end()
