"""Finding tool calls in a reply, and the schema that forces one."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

from shardwise.engine.text import StopFinder
from shardwise.server.requests import Function
from shardwise.server.tool_formats import ToolFormat

_BARE_CALL = '{"name"'
_OBJECT_START = re.compile(r'\{\s*"')
_BETWEEN_CALLS = "[],; \n"


class CallFinder:
    """Lets text through until a call may begin, and holds the rest until the reply has ended.

    A call follows the format's marker, or opens the answer. One in thoughts or amid prose is only a mention.
    """

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._marker = form.markers[0] if len(form.markers[0]) > 1 else None
        self._starts = StopFinder([_BARE_CALL, self._marker or f"[{_BARE_CALL}"])
        self._text, self._shown = "", 0

    def add(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """More content, and at the end the calls."""
        if not self._names:
            return text, []
        self._text += text
        is_held = self._starts.found or self._text.lstrip().startswith(("{", "["))
        content = "" if is_held else self._starts.add(text, last)
        self._shown += len(content)
        if not last:
            return content, []
        calls, rest = self._split()
        return content + rest, calls

    def _split(self) -> tuple[list[dict[str, Any]], str]:
        """The calls, and what else has not been shown."""
        text, calls, others = self._text, [], ""
        thoughts = "".join(text.rpartition("</think>")[:2]) or text * text.lstrip().startswith("<think>")
        done = searched = len(thoughts)
        may_be_bare = True
        while start := _OBJECT_START.search(text, searched):
            before = text[searched : start.start()]
            may_be_bare &= not self._unmarked(before).strip(_BETWEEN_CALLS)
            try:
                found, searched = json.JSONDecoder().raw_decode(text, start.start())
                call = self._call_of(found)
            except (ValueError, RecursionError) as error:
                searched, call = max(getattr(error, "pos", len(text)), start.end()), None
            may_be_bare = call is not None and (may_be_bare or before.rstrip().endswith(self._marker or ()))
            if call and may_be_bare:
                calls.append(call)
                others, done = others + text[max(done, self._shown) : start.start()], searched
        if not calls:
            return [], text[self._shown :]
        others = self._unmarked(others + text[done:])
        return calls, thoughts[self._shown :] + (others.strip() if others.strip(_BETWEEN_CALLS) else "")

    def _call_of(self, found: dict[str, Any]) -> dict[str, Any] | None:
        name, arguments = found.get("name"), found.get(self._form.arguments_key, found.get("arguments"))
        if not isinstance(name, str) or name not in self._names or not isinstance(arguments, dict):
            return None
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        # Mistral's template takes only ids of nine letters and digits.
        return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}

    def _unmarked(self, text: str) -> str:
        for marker in (each for each in self._form.markers if len(each) > 1):
            text = text.replace(marker, "")
        return text


def opening_pattern(form: ToolFormat) -> bytes:
    opening, bare = form.opening.strip().encode(), rb'\A\s*(?=\{"name")'
    return re.escape(opening) + rb"\s*(?=\{)|" + bare if opening else bare


def schema_of_calls(form: ToolFormat, functions: Sequence[Function], answer: object = None) -> dict[str, Any]:
    """One call of any of the functions, or else an `answer` of that schema."""
    definitions, options = {}, []
    is_exact = answer is not None or any(function.strict for function in functions)
    for index, function in enumerate(functions):
        # Beside an exact schema, one that is not strict must not be the cause of a refusal.
        parameters = function.parameters if function.strict or not is_exact else {}
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        definitions[f"tool{index}"] = _moved({"type": "object"} | closed | parameters, f"tool{index}")
        fields = {"name": {"const": function.name}, form.arguments_key: {"$ref": f"#/$defs/tool{index}"}}
        options.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    if answer is not None:
        definitions["answer"] = _moved(answer, "answer")
        options.append({"$ref": "#/$defs/answer"})
    return {"anyOf": options, "$defs": definitions, "x-guidance": {"lenient": not is_exact}}


def _moved(schema: Any, name: str) -> Any:
    """With its references pointing to where it now lies."""
    if isinstance(schema, list):
        return [_moved(each, name) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(each, name) for key, each in schema.items() if key != "$id" or not isinstance(each, str)}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = f"#/$defs/{name}{target[1:]}"
    return moved
