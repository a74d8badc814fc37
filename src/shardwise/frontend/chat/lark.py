"""Grammars, in llguidance's Lark, for a reply's answer or tool call as the model's own format spells it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwise.frontend.chat.formats import Members, ReplyFormat, ToolCallFormat
from shardwise.frontend.chat.markers import (
    ID,
    INDEX,
    KEY,
    NAME,
    SLOTS,
    SPECIAL,
    WORD,
    SpecialTokens,
    common_start,
    pieces,
)
from shardwise.frontend.chat.tools import Schema, Tool

_SLOTS = {ID: "/[a-zA-Z0-9_]{1,40}/", INDEX: "/[0-9]{1,4}/", WORD: "/[a-z]{1,10}/"}
# One space at most: with free whitespace, a model may go on writing it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OF_RAW_STRINGS = {"type", "enum", "const", "minLength", "maxLength", "description", "title", "default", "examples"}
_IN_PYTHON = {"boolean": ("True", "False"), "null": ("None",)}  # as many templates print them
_UNIONS = {"anyOf", "oneOf", "$ref"}


class Lark:
    """Collects rules. `added` has the ids of the tokenizer's added tokens that are not special."""

    def __init__(self, special: SpecialTokens, added: Mapping[str, int]) -> None:
        self._special, self._rules = special, dict[str, str]()
        # llguidance does not match these by their text.
        self._added = {text: token for text, token in added.items() if text[:1] + text[-1:] == "<>"}
        self._token = re.compile(f"({SPECIAL}|<[^<>\ud800-\udfff]*>)")
        self.schemas: list[Mapping[str, Any]] = []

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._rules.items())])

    def rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault(body, f"r{len(self._rules)}{attributes}").partition("[")[0]

    def one_of(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(each or '""' for each in bodies)))

    def spelled(self, marker: str) -> str:
        """A lexeme for each character, since the lexer never goes back to try a shorter one."""
        parts = []
        for part in self._token.split(marker):
            letters = " ".join(map(self._character, part))
            parts.append(f"(<[{self._added[part]}]> | {letters})" if part in self._added else letters)
        return " ".join(filter(None, parts))

    def _character(self, each: str) -> str:
        return f"<[{self._special.ids[each]}]>" if each in self._special.ids else _SLOTS.get(each) or _quoted(each)

    def space(self, most: int = 3) -> str:
        return " ".join([r"/[ \n]/?"] * most)

    def json(self, schema: Mapping[str, Any]) -> str:
        self.schemas.append(schema)
        return self.rule(f"%json {json.dumps(schema)}")

    def raw_string(self, least: int, most: object, closing: str) -> str:
        """Any text up to the closing."""
        parts = self._token.split(closing)
        first = next(
            (i for i, each in enumerate(parts) if each in self._added or each in self._special.ids), len(parts)
        )
        plain, text = "".join(parts[:first]), f"/(?s:.{{{least},{most}}})/"
        lexeme = f"{text} {_quoted(plain)}" if plain else text
        if first == len(parts):
            return self.rule(lexeme, "[lazy]")
        name = self._rules.setdefault(lexeme, f"R{len(self._rules)}")
        return f"{name} {self.spelled(''.join(parts[first:]))}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def answer_rule(lark: Lark, form: ReplyFormat, body: str) -> str:
    openings = [lark.spelled(each.strip()) + " " + lark.space() for each in form.content_openings[:2]]
    return f"{lark.one_of(openings)}? {body}" if openings else body


def trigger_of(calls: ToolCallFormat) -> str:
    """The end of a head, after which only a call can follow. Empty if a call has no marker."""
    head = calls.heads[0] if calls.keys is not None else calls.heads[0].rpartition(NAME)[0]
    return "".join(pieces(re.split(f"[{SLOTS}]", head)[-1])[-1:]).strip()


class CallRules:
    def __init__(self, lark: Lark, calls: ToolCallFormat, tools: Sequence[Tool], is_required: bool) -> None:
        self._lark, self._calls, self._tools, self._is_required = lark, calls, tools, is_required

    def required(self, joint: str) -> str:
        """One whole call. `joint` comes between the reasoning and its head."""
        calls = self._calls
        others = calls.heads[2 + calls.follows_prose :]
        heads = [*calls.heads[:2], *others, *(joint + each for each in others)]
        return self._call([each.lstrip() for each in heads], calls.closing)

    def after(self, trigger: str) -> str:
        """The rest of a call that the model has begun, and any that follow without a trigger of their own."""
        calls, lark = self._calls, self._lark
        if calls.keys is None:
            heads = [each.rpartition(trigger)[2] for each in calls.heads if trigger in each]
            return self._call(heads, self._closing if calls.members else "")
        if not trigger or calls.between is None or trigger in calls.between or not calls.closing.strip():
            return self._call([""], "")
        more = f"({lark.space(8)} {lark.spelled(calls.between.strip())} {lark.space(8)} {self._call([''], '')})*"
        return f"{self._call([''], '')} {more} {lark.space(8)} {lark.spelled(calls.closing.lstrip())}"

    @property
    def _closing(self) -> str:
        """Of the arguments, whether or not another call follows."""
        return common_start(self._calls.closing, self._calls.between or self._calls.closing).rstrip()

    def _call(self, heads: Sequence[str], any_closing: str) -> str:
        lark, members, options = self._lark, self._calls.members, []
        for tool in self._tools:
            head = lark.one_of(lark.spelled(each.replace(NAME, tool.name)) for each in heads)
            closing = any_closing.replace(NAME, tool.name)
            if tool.is_strict or self._is_required or self._calls.keys is not None:
                options.append(f"{head} {self._body(tool)} {lark.spelled(closing)}")
            else:  # it is free once its name has ended
                options.append(
                    f"{head} {lark.one_of(map(lark.spelled, [members.opening, closing])) if members else ''}"
                )
        return lark.one_of(options)

    def _body(self, tool: Tool) -> str:
        calls = self._calls
        # A tool that is not strict is held to its schema only in a call that was required, and as far as can be.
        parameters = tool.parameters if tool.is_strict or self._is_required else {}
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        parameters = {"type": "object"} | closed | parameters
        if calls.members and (rule := self._members(calls.members, tool, parameters)) is not None:
            return rule
        if calls.keys is None:
            return self._json(tool, parameters, parameters)
        arguments = {"$ref": "#/$defs/all"}
        known = {calls.name_key: {"const": tool.name}, calls.arguments_key: arguments}
        fields: dict[str, Any] = {key: known.get(key, {"type": "string", "maxLength": 40}) for key in calls.keys}
        fields, required = (fields, list(known)) if calls.keys else ({tool.name: arguments}, [tool.name])
        call = {"type": "object", "properties": fields, "required": required, "additionalProperties": False}
        return self._json(tool, call, parameters)

    def _json(self, tool: Tool, schema: Mapping[str, Any], parameters: Mapping[str, Any]) -> str:
        """`schema` may refer to all the parameters."""
        if schema is not parameters and "$ref" in json.dumps(schema):
            schema = {**schema, "$defs": {"all": _moved(parameters)}}
        # A call that the model began by itself has the model's own spacing.
        spacing = _SPACING if self._is_required or self._calls.members else {}
        return self._lark.json({**schema, "x-guidance": spacing | {"lenient": not tool.is_strict}})

    def _members(self, members: Members, tool: Tool, parameters: Mapping[str, Any]) -> str | None:
        """None if these markers cannot hold the schema. The arguments are then JSON, which is read after any head."""
        lark, properties = self._lark, parameters.get("properties")
        if not isinstance(properties, dict) or (tool.is_strict and parameters.keys() & {*_UNIONS, "allOf"}):
            return None
        required = parameters.get("required") or ()
        if any(each not in properties for each in required):
            return None
        first = rest = ""  # the rules for the keys from one on: with none before them, and after a separator
        for key in reversed(sorted(properties, key=str.lower) if members.is_sorted else list(properties)):
            if (values := self._values(members, tool, properties[key], parameters, lark.spelled(key))) is None:
                return None
            member = f"{lark.spelled(members.opening + key)} {lark.one_of(values)}"
            first = lark.one_of([f"{member} {rest}", *([] if key in required else [first])])
            rest = lark.rule(f"({lark.spelled(members.separator)} {member}){'?' * (key not in required)} {rest}")
        return first

    def _values(
        self, members: Members, tool: Tool, schema: Any, parameters: Mapping[str, Any], key: str
    ) -> list[str] | None:
        """The ways to write what follows a key."""
        lark, whole = self._lark, Schema(parameters, [schema])

        def spelled(marker: str) -> str:
            return f" {key} ".join(map(lark.spelled, marker.split(KEY)))

        def as_json(part: Any) -> str:
            value = self._json(tool, _moved(part) if isinstance(part, dict) else {}, parameters)
            fits = Schema(parameters, [part])
            is_free = not any(each.keys() & {"enum", "const", "not"} for each in fits.alternatives())
            words = [word for kind, each in _IN_PYTHON.items() if is_free and kind in fits.types for word in each]
            value = lark.one_of([value, *map(lark.spelled, words)])
            return f"{spelled(members.other.before)} {value} {spelled(members.other.after)}"

        # Barred from its own way of nesting, a model might leave a list empty.
        if whole.types & {"array", "object"} and (members.repeats_key or members.quote not in (None, '"', "'")):
            return None
        if members.quote in ('"', "'") or (whole.types and "string" not in whole.types):
            return [as_json(schema)]
        quote, values = members.quote or "", []
        before, (closing, repeats, tail) = (
            spelled(members.string.before + quote),
            (quote + members.string.after).partition(KEY),
        )
        tail = f"{key} {lark.spelled(tail)}" * bool(repeats)
        for part in list(whole.alternatives()) or [{}]:
            if part.keys() & _UNIONS:
                continue
            types = Schema(parameters, [part]).types
            if types and "string" not in types:
                values.append(as_json(part))
                continue
            if tool.is_strict and part.keys() - _OF_RAW_STRINGS:
                return [as_json(schema)] if quote else None
            listed = [part["const"]] if "const" in part else part.get("enum")
            if listed is None:
                texts = [lark.raw_string(int(part.get("minLength", 0)), part.get("maxLength", ""), closing)]
                others: Any = {"type": sorted(types - {"string"})} if types - {"string"} else None if types else {}
            else:
                texts = [lark.spelled(each + closing) for each in listed if isinstance(each, str)]
                others = {"enum": rest} if (rest := [each for each in listed if not isinstance(each, str)]) else None
            values += [f"{before} {each} {tail}" for each in texts]
            # Where both have the same markers, free text already covers the other types.
            if others is not None and (listed is not None or quote or members.string != members.other):
                values.append(as_json(others))
        return values or None


def _moved(schema: Any) -> Any:
    """With its references pointing to where the parameters now lie."""
    if isinstance(schema, list):
        return list(map(_moved, schema))
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(each) for key, each in schema.items() if key != "$id" or not isinstance(each, str)}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = f"#/$defs/all{target[1:]}"
    return moved
