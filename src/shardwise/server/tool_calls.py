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


class CallFinder:
    """Lets text through until a call may begin, and holds the rest until the reply has ended."""

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._form, self._names, marker = form, names, form.markers[0]
        self._starts = StopFinder([_BARE_CALL, marker if len(marker) > 1 else marker + _BARE_CALL] if names else [])
        self._held = ""

    def add(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """More content, and at the end the calls. What only looks like a call stays content."""
        self._held += text
        content = "" if self._starts.found else self._starts.add(text, last)
        self._held = self._held[len(content) :]
        if not last:
            return content, []
        calls, others = self._split(self._held)
        if not calls:
            return content + self._held, []
        for marker in filter(None, self._form.markers):
            others = others.replace(marker, "")
        return content + (others.strip() if others.strip(",; \n") else ""), calls

    def _split(self, text: str) -> tuple[list[dict[str, Any]], str]:
        calls, others, done, searched = [], "", 0, 0
        while start := _OBJECT_START.search(text, searched):
            try:
                found, searched = json.JSONDecoder().raw_decode(text, start.start())
            except (ValueError, RecursionError) as error:
                searched = max(getattr(error, "pos", len(text)), start.end())
                continue
            name, arguments = found.get("name"), found.get(self._form.arguments_key, found.get("arguments"))
            if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                # Mistral's template takes only ids of nine letters and digits.
                calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
                others, done = others + text[done : start.start()], searched
        return calls, others + text[done:]


def opening_pattern(form: ToolFormat) -> bytes:
    opening = form.opening.strip().encode()
    return re.escape(opening) + rb"\s*(?=\{)" if opening else rb'\A\s*(?=\{"name")'


def schema_of_calls(form: ToolFormat, functions: Sequence[Function], answer: object = None) -> dict[str, Any]:
    """One call of any of the functions, or else an `answer` of that schema."""
    definitions, options = {}, []
    for index, function in enumerate(functions):
        closed = {"additionalProperties": False} if "properties" in function.parameters else {}
        definitions[f"tool{index}"] = _moved({"type": "object"} | closed | function.parameters, f"tool{index}")
        fields = {"name": {"const": function.name}, form.arguments_key: {"$ref": f"#/$defs/tool{index}"}}
        options.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    if answer is not None:
        definitions["answer"] = _moved(answer, "answer")
        options.append({"$ref": "#/$defs/answer"})
    is_exact = answer is not None or any(function.strict for function in functions)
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
