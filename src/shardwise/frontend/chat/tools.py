"""The tools of a request, and typing arguments by their schemas."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.chat.literals import whole_literal

_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_MOST_ALTERNATIVES = 256  # of one value's schema; references may form a cycle


class CalledFunction(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """As transformers' chat templates take it."""

    id: str
    type: Literal["function"]
    function: CalledFunction


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    is_strict: bool
    shown: dict[str, Any]  # to the template

    def called_with(self, arguments: Mapping[str, Any]) -> CalledFunction:
        schema = Schema(self.parameters, [self.parameters])
        return {"name": self.name, "arguments": {k: schema.of_key(k).fitted(v) for k, v in arguments.items()}}


@dataclass(frozen=True, eq=False)
class Tools:
    by_name: Mapping[str, Tool]
    is_required: bool


def read_tools(given: object, choice: object) -> Tools | None:
    """None if the model is to call none."""
    if not isinstance(given, Sequence | None) or isinstance(given, str):
        raise InvalidArgument(f"tools must be a list of functions or their schemas, not {reprlib.repr(given)}.")
    tools = {tool.name: tool for tool in map(_read_tool, given or ())}
    if choice in ("auto", "none"):
        return Tools(tools, False) if tools and choice == "auto" else None
    if choice != "required":
        function = choice.get("function") if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise InvalidArgument(
                'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
                f"not {reprlib.repr(choice)}."
            )
        tools = {name: tools[name]} if name in tools else {}
    if not tools:
        raise InvalidArgument("tool_choice asks for a tool that tools does not have.")
    return Tools(tools, True)


def _read_tool(given: Any) -> Tool:
    with explained(f"The tool {reprlib.repr(given)} cannot be described", InvalidArgument):
        if callable(given):
            from transformers.utils.chat_template_utils import get_json_schema

            given = get_json_schema(given)
        function = dict(given.get("function", given)) if isinstance(given, Mapping) else {}
        json.dumps(function)
    is_strict = bool(function.pop("strict", False))
    function = {"name": None, "description": ""} | {k: v for k, v in function.items() if k != "type" and v is not None}
    parameters = function.setdefault("parameters", {"type": "object", "properties": {}})
    if not isinstance(function["name"], str) or not function["name"] or not isinstance(parameters, dict):
        raise InvalidArgument(
            'A tool must be a function, or such as {"type": "function", "function": {"name": "f", "parameters": {}}}, '
            f"not {reprlib.repr(given)}."
        )
    # Many templates loop over the properties without looking for them.
    shown = function | {"parameters": parameters | {"properties": parameters.get("properties") or {}}}
    return Tool(function["name"], parameters, is_strict, {"type": "function", "function": shown})


@dataclass(frozen=True)
class Schema:
    """A part of a tool's parameters."""

    root: Mapping[str, Any]
    parts: Sequence[Any]  # the value fits one of them

    def alternatives(self) -> Iterator[Mapping[str, Any]]:
        """With references followed, and unions spread out."""
        waiting = list(self.parts)
        for _ in range(_MOST_ALTERNATIVES):
            if not waiting:
                return
            if isinstance(part := waiting.pop(0), Mapping):
                yield part
                waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(key))]
                waiting += [self._target(part["$ref"])] if isinstance(part.get("$ref"), str) else []

    def _target(self, reference: str) -> Any:
        target: Any = self.root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target

    @property
    def types(self) -> set[str]:
        found: set[str] = set()
        for part in self.alternatives():
            found.update(each for each in _listed(part.get("type")) if isinstance(each, str))
            values = [*_listed(part.get("enum")), *([part["const"]] if "const" in part else [])]
            found.update(name for value in values for name in _TYPES.get(type(value), ()))
            found.update(["null"] if part.get("nullable") else [])
        return found

    def of_key(self, key: str) -> "Schema":
        listed = [each["properties"] for each in self.alternatives() if isinstance(each.get("properties"), Mapping)]
        others = [each.get("additionalProperties") for each in self.alternatives()]
        return Schema(self.root, [each[key] for each in listed if key in each] or others)

    @property
    def of_items(self) -> "Schema":
        return Schema(self.root, [each.get("items") for each in self.alternatives()])

    def fitted(self, value: Any) -> Any:
        """Even in JSON, models put quotes around a number, or leave them out around a string of digits."""
        types = self.types
        if isinstance(value, str) and types and "string" not in types:
            return self.typed(value)
        return str(value) if type(value) is int and types - {"null"} == {"string"} else value

    def typed(self, text: str) -> Any:
        """The value that unquoted text stands for. It stays text if it fits no other of the types."""
        types = self.types
        if not text.strip() and "string" not in types and types & {"array", "object"}:
            return [] if "array" in types else {}
        try:
            value = whole_literal(text)
        except ValueError:
            return text
        if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
            return int(value)
        if isinstance(value, str) or (not types and text.strip().lower() == "none"):
            return text
        return value if "string" not in types or types & _TYPES[type(value)] else text


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
