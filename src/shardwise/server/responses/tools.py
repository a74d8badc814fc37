"""The tools of a request to /v1/responses. A chat template knows only functions, so each becomes one."""

import json
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from pydantic import Field

from shardwise.server.api_error import ApiError
from shardwise.server.body_types import Listed, Typed

_NO_HOSTED_TOOLS = "The server has no tools of its own."


class InputFormat(Typed):
    NEEDS: ClassVar = {"text": (), "grammar": ("syntax", "definition")}

    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class Definition(Typed):
    NEEDS: ClassVar = {
        "function": ("name",),
        "custom": ("name",),
        "namespace": ("name", "tools"),
        "tool_search": (),
        "web_search": (),
    }
    ADVICE: ClassVar = f"{_NO_HOSTED_TOOLS} Send a function, a custom tool, or a namespace of those."

    name: str = Field(default="", min_length=1, max_length=120)
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat | None = None
    tools: "Listed[Definition]" = Field(default_factory=list)
    execution: str = "server"
    external_web_access: bool = True

    def as_function(self) -> dict[str, Any]:
        if self.type == "function":
            return {"description": self.description, "parameters": self.parameters, "strict": self.strict}
        text, described, grammar = {"type": "string"}, self.description, self.format or InputFormat(type="text")
        if grammar.syntax:
            described += f"\nThe input must match this {grammar.syntax} grammar:\n{grammar.definition}"
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"description": described.strip(), "parameters": parameters, "strict": "pattern" in text}


class Toolbox:
    def __init__(self, given: Iterable[Definition]) -> None:
        self.listed: list[Definition] = []  # that the model gets
        self._by_name: dict[str, tuple[Definition | None, Definition]] = {}  # with each one's namespace
        for tool in given:
            # The model sees every tool from the start, and Codex's default search is of a cache, which is empty here.
            searches_cache = tool.type == "web_search" and not tool.external_web_access
            if searches_cache or (tool.type == "tool_search" and tool.execution == "server"):
                continue
            self.listed.append(tool)
            for namespace, each in (
                [(tool, each) for each in tool.tools] if tool.type == "namespace" else [(None, tool)]
            ):
                if each.type not in ("function", "custom"):
                    advice = ' In Codex, set web_search = "disabled".' * (each.type == "web_search")
                    raise ApiError(400, f"tools: {each.type} is not supported. {_NO_HOSTED_TOOLS}{advice}", "tools")
                self._by_name[function_name(namespace.name if namespace else "", each.name)] = namespace, each

    def functions(self) -> list[dict[str, Any]]:
        functions, described = [], set[str]()
        for name, (namespace, tool) in self._by_name.items():
            function = {"name": name} | tool.as_function()
            if namespace and namespace.name not in described:  # once, since it may be long
                described.add(namespace.name)
                function["description"] = f"{namespace.description}\n{function['description']}".strip()
            functions.append({"type": "function", "function": function})
        return functions

    def names_in(self, namespace: str) -> list[str]:
        return [name for name, (outer, _) in self._by_name.items() if outer and outer.name == namespace]

    def item_for(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """A call of that function, as the client declared its tool."""
        namespace, tool = self._by_name[name]
        item = {"name": tool.name} | ({"namespace": namespace.name} if namespace else {})
        if tool.type == "function":
            return item | {"type": "function_call", "arguments": json.dumps(arguments, ensure_ascii=False)}
        text = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get("input", arguments or "")
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        return item | {"type": "custom_tool_call", "input": text}


def function_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
