"""/v1/chat/completions."""

import json
from collections.abc import Collection
from typing import Any

from shardwise.engine.completion import Completion
from shardwise.engine.params import SamplingParams, ToolParams
from shardwise.errors import InvalidArgument, explained
from shardwise.server.errors import Refusal
from shardwise.server.generator import Generator
from shardwise.server.replies import Reply, finite
from shardwise.server.requests import ChatRequest, Function, Message, Tool, check_size
from shardwise.server.tool_calls import CallFinder, opening_pattern, schema_of_calls
from shardwise.server.tool_formats import ToolFormat


def start_chat(generator: Generator, request: ChatRequest) -> Reply:
    form, functions = generator.tool_format, _callable(request)
    tools = [each.model_dump(exclude={"function": {"strict"}}) for each in request.tools] if functions else []
    check_size("tools", tools)
    is_forced = request.tool_choice not in ("none", "auto")
    params = _sampling(request, form, functions, is_forced)
    messages, tools = form.for_template(list(map(_plain, request.messages)), tools)
    prompts = [generator.read_chat(messages, request.chat_template_kwargs, tools, form.opening * is_forced)]
    stream, names = generator.start(prompts, params, request.stream), {each.name for each in functions}
    return Reply(request, prompts, stream, lambda _: _Writer(generator, request, names), "chat.completion")


def _callable(request: ChatRequest) -> list[Function]:
    wanted, functions = request.tool_choice, [each.function for each in request.tools]
    if isinstance(wanted, Tool):
        functions = [each for each in functions if each.name == wanted.function.name]
    if not functions and wanted not in ("none", "auto"):
        raise Refusal(400, "tool_choice asks for a tool that tools does not have.", "tool_choice")
    return [] if wanted == "none" else functions


def _sampling(request: ChatRequest, form: ToolFormat, functions: list[Function], is_forced: bool) -> SamplingParams:
    if request.top_logprobs and not request.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    options: dict[str, Any] = {
        "max_tokens": request.max_completion_tokens or request.max_tokens,
        "logprobs": request.top_logprobs if request.logprobs else None,
    }
    if is_forced or (functions and request.format_schema is not None):
        options["json_schema"] = schema_of_calls(form, functions, None if is_forced else request.format_schema)
    elif any(each.strict for each in functions):
        options |= {"json_schema": schema_of_calls(form, functions), "opening": opening_pattern(form)}
        return request.sampling(ToolParams, **options)
    return request.sampling(**options)


def _plain(message: Message) -> dict[str, Any]:
    """As chat templates expect it."""
    if message.content is None and message.role != "assistant":
        raise Refusal(400, f"A {message.role} message needs content.", "messages")
    plain = message.model_dump(exclude_none=True, exclude={"tool_calls"} if not message.tool_calls else None)
    for call in plain.get("tool_calls", ()):
        with explained("The arguments of a tool call in messages are not JSON", InvalidArgument):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return plain | {"role": "system" if message.role == "developer" else message.role, "content": message.content or ""}


class _Writer:
    def __init__(self, generator: Generator, request: ChatRequest, tools: Collection[str]) -> None:
        self._generator, self._request, self._is_first = generator, request, True
        self._finder = CallFinder(generator.tool_format, tools)

    def write(self, piece: Completion) -> dict[str, Any] | None:
        request, reason = self._request, piece.finish_reason
        content, calls = self._finder.add(piece.text, last=reason is not None)
        message: dict[str, Any] = {"role": "assistant", "content": content} if self._is_first else {}
        if content or calls:
            message["content"] = content or None
        if calls := calls if request.parallel_tool_calls else calls[:1]:
            message["tool_calls"] = [{"index": i} | each for i, each in enumerate(calls)] if request.stream else calls
        logprobs = {"content": self._logprobs(piece), "refusal": None} if request.logprobs else None
        self._is_first = False
        if not (message or logprobs or reason):
            return None
        choice = {"delta": message} if request.stream else {"message": message | {"refusal": None}}
        return choice | {"logprobs": logprobs, "finish_reason": "tool_calls" if calls and reason == "stop" else reason}

    def _logprobs(self, piece: Completion) -> list[dict[str, Any]]:
        generator, found = self._generator, []

        def described(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": generator.text_of(token),
                "logprob": finite(logprob),
                "bytes": [*generator.bytes_of(token)],
            }

        for token, entry in zip(piece.token_ids, piece.logprobs or (), strict=True):
            best = sorted(entry.items(), key=lambda item: -item[1])[: self._request.top_logprobs]
            found.append(described(token, entry[token]) | {"top_logprobs": [described(*each) for each in best]})
        return found[:-1] if piece.finish_reason == "stop" and piece.token_ids[-1] in generator.eos_ids else found
