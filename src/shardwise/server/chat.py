"""The one chat path, and the replies of /v1/chat/completions. The other APIs translate their requests into its."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.chat.tools import ToolCall, Tools, read_tools
from shardwise.frontend.inputs.prompts import Encoded
from shardwise.frontend.outputs import Completion
from shardwise.server.api_error import ApiError
from shardwise.server.choices import ChoicesWriter
from shardwise.server.generation import Generation, ReasoningBudget, ReplyWriter, finite
from shardwise.server.generator import Generator
from shardwise.server.schemas import AllowedToolChoice, ChatRequest, Function, Message, Tool, check_size
from shardwise.server.thinking import switches

_ROLES = {"developer": "system", "function": "tool"}


class ChatInput:
    """`name` is what errors call the messages."""

    def __init__(self, generator: Generator, request: ChatRequest, name: str = "messages") -> None:
        self._generator, self._request, self._name = generator, request, name
        if request.add_special_tokens:
            raise ApiError(400, "add_special_tokens is for a prompt. A template adds its own.", "add_special_tokens")
        self._messages = list(map(_plain, request.messages))
        tools, is_on = _tools_of(request), request.reasons
        variables = request.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        given = {"reasoning_effort": request.effort, "verbosity": request.verbosity, "documents": request.documents}
        variables |= {name: each for name, each in given.items() if each is not None}
        if is_on is not None:
            variables |= switches(generator.template_source(tools is not None), is_on)
        if request.documents and "documents" not in generator.template_source(tools is not None):
            raise ApiError(400, "documents is not supported by this model's chat template.", "documents")
        self._options = ChatOptions(
            None, variables | request.chat_template_kwargs, tools, "" if is_on is False else None
        )

    def prompt(self, reasoning: str | None = None) -> Encoded:
        options = self._options if reasoning is None else replace(self._options, reasoning=reasoning)
        return self._generator.read_chat(self._messages, self._name, options)

    def count_tokens(self) -> int:
        return len(self.uncut_ids())

    def uncut_ids(self) -> list[int]:
        """Also of a chat that is longer than the context."""
        return self._generator.tokenize_chat(self._messages, self._name, self._options)

    def generation(self, prompt: Encoded, writer: ReplyWriter, needs_each_token: bool = False) -> Generation:
        request, budget = self._request, None
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        params = request.sampling(
            max_tokens=request.max_completion_tokens or request.max_tokens,
            logprobs=request.top_logprobs if request.logprobs else None,
        )
        if request.budget and prompt.reply and prompt.reply.thinks:
            if max(params.n, params.num_beams) > 1:
                raise ApiError(400, "A budget for reasoning cannot be used with n or num_beams above 1.", "n")
            budget = ReasoningBudget(request.budget, self.prompt)
        return Generation([prompt], params, writer, request.stream, needs_each_token, budget)


def read_chat(request: ChatRequest, generator: Generator, model: str) -> Generation:
    prompt = (chat := ChatInput(generator, request)).prompt()
    return chat.generation(prompt, ChoicesWriter(request, model, lambda _: _Writer(generator, request, prompt)))


def _tools_of(request: ChatRequest) -> Tools | None:
    if request.tools and request.functions:
        raise ApiError(400, "Give tools or functions, not both.", "functions")
    functions = request.functions or [each.function for each in request.tools]
    listed = [each.model_dump() for each in functions]
    check_size("tools", listed)
    choice = request.function_call or request.tool_choice
    if isinstance(choice, AllowedToolChoice):
        names = {each.function.name for each in choice.allowed_tools.tools}
        if missing := names - {each.name for each in functions}:
            raise ApiError(400, f"tool_choice allows {min(missing)!r}, which tools does not have.", "tool_choice")
        return read_tools([each for each in listed if each["name"] in names], choice.allowed_tools.mode)
    choice = choice.function if isinstance(choice, Tool) else choice
    return read_tools(listed, {"function": {"name": choice.name}} if isinstance(choice, Function) else choice)


def _plain(message: Message) -> dict[str, Any]:
    if message.content is None and message.role not in ("assistant", "function"):
        raise ApiError(400, f"A {message.role} message needs content.", "messages")
    plain = {"content": ""} | message.model_dump(exclude_none=True) | {"role": _ROLES.get(message.role, message.role)}
    if call := plain.pop("function_call", None):
        plain["tool_calls"] = [{"function": call}]
    if isinstance(message.content, list):
        plain["content"] = [
            {"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part
            for part in message.content
        ]
    return plain


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def logprobs_of(generator: Generator, prompt: Encoded, piece: Completion, top: int) -> list[dict[str, Any]]:
    def described(token: int, logprob: float) -> dict[str, Any]:
        return {"token": generator.text_of(token), "logprob": finite(logprob), "bytes": [*generator.bytes_of(token)]}

    found = []
    for token, entry in zip(piece.token_ids, piece.logprobs or (), strict=True):
        best = sorted(entry.items(), key=lambda item: -item[1])[:top]
        found.append(described(token, entry[token]) | {"top_logprobs": [described(*each) for each in best]})
    assert prompt.reply
    has_end = piece.finish_reason == "stop" and piece.token_ids[-1] in prompt.reply.protocol.end_ids(generator.eos_ids)
    return found[:-1] if has_end else found


class _Writer:
    def __init__(self, generator: Generator, request: ChatRequest, prompt: Encoded) -> None:
        self._generator, self._request, self._prompt, self._is_first, self._calls = generator, request, prompt, True, 0

    def write(self, piece: Completion) -> dict[str, Any] | None:
        request, reason, logprobs = self._request, piece.finish_reason, None
        message: dict[str, Any] = {"role": "assistant", "content": ""} if self._is_first else {}
        if piece.reasoning and request.include_reasoning and not request.reasoning.exclude:
            message |= {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}  # clients read either
        calls, field = self._calls_of(piece.tool_calls), "function_call" if request.functions else "tool_calls"
        if piece.text or calls:
            message["content"] = piece.text or None
        if calls:
            message[field] = calls[0]["function"] if request.functions else calls
        if request.logprobs:
            entries = logprobs_of(self._generator, self._prompt, piece, request.top_logprobs)
            logprobs = {"content": entries, "refusal": None}
        self._is_first = False
        if not (message or logprobs or reason):
            return None
        choice = {"delta": message} if request.stream else {"message": message | {"refusal": None}}
        return choice | {"logprobs": logprobs, "finish_reason": field if self._calls and reason == "stop" else reason}

    def _calls_of(self, made: Sequence[ToolCall]) -> list[dict[str, Any]]:
        request, calls = self._request, list[dict[str, Any]]()
        for each in made if request.parallel_tool_calls and not request.functions else made[: 1 - self._calls]:
            function = {**each["function"], "arguments": arguments_of(each)}
            calls.append({**({"index": self._calls} if request.stream else {}), **each, "function": function})
            self._calls += 1
        return calls
