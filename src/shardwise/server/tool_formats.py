"""How a model writes a tool call, found by having its chat template write one."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

_TOOL = {"name": "probe_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "probe0123", "type": "function", "function": {"name": "probe_tool", "arguments": {"probe_key": 1}}}
_INSTRUCTION = (
    "You can call these tools:\n{tools}\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


@dataclass(frozen=True)
class ToolFormat:
    """The default is the one that we describe to a model whose template has no calls in JSON."""

    is_native: bool = False
    opening: str = "<tool_call>\n"
    arguments_key: str = "arguments"
    markers: tuple[str, str] = ("<tool_call>", "</tool_call>")  # around a call, as far as they show in the text
    has_system_role: bool = True

    @staticmethod
    def of(tokenizer: Any, template: str | None) -> "ToolFormat":
        def written(messages: list[Any], **options: Any) -> str:
            tools = [{"type": "function", "function": _TOOL}]
            return str(
                tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)
            )

        def shown(text: str) -> str:
            ids = tokenizer.encode(text, add_special_tokens=False)
            return str(tokenizer.decode(ids, skip_special_tokens=True)).strip()

        question = {"role": "user", "content": "Hi"}
        try:
            written([{"role": "system", "content": "Hi"}, question])
            described = ToolFormat()
        except Exception:
            described = ToolFormat(has_system_role=False)
        try:
            prompt = written([question], add_generation_prompt=True)
            whole = written([question, {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
        except Exception:  # no template, or one that refuses tools
            return described
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        reply = whole[len(shared) :].rpartition("</think>")[2]
        found = re.search(r'\{"name": "probe_tool", "(\w+)": \{"probe_key": 1\}[^{}]*\}', reply)
        if not found or "probe_tool" not in prompt:
            return described
        opening = reply[: found.start()].lstrip()
        return ToolFormat(True, opening, found[1], (shown(opening), shown(reply[found.end() :])))

    def for_template(self, messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
        """The messages and the tools. For a template that would drop calls and tools, they become text."""
        if self.is_native:
            return messages, list(tools) or None
        runs = groupby(messages, lambda message: message["role"] == "tool")  # roles may have to alternate
        messages = [each for is_tool, run in runs for each in ([_results(run)] if is_tool else map(_as_text, run))]
        if tools:
            listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
            if self.has_system_role and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0] = messages[0] | {"content": _joined(messages[0]["content"], _INSTRUCTION.format(tools=listed))}
        return messages, None


def _results(messages: Iterable[dict[str, Any]]) -> dict[str, Any]:
    parts = (part for each in messages for part in ("<tool_response>", each["content"], "</tool_response>"))
    return {"role": "user", "content": _joined(*parts)}


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ())]
    if not calls:
        return message
    texts = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return {"role": message["role"], "content": _joined(message["content"], *texts)}


def _joined(*contents: Any) -> list[Any]:
    """As parts, which the prompt's reader puts on lines of their own."""
    listed = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents if each)
    return [part for parts in listed for part in parts]
