"""/v1/chat/completions."""

import json
from typing import Any

from shardwise.frontend.chat.protocol import ReplyPlan
from shardwise.frontend.chat.tools import read_tools
from shardwise.frontend.outputs import Completion
from shardwise.server.api_error import ApiError
from shardwise.server.generator import Generator
from shardwise.server.replies import Reply, finite
from shardwise.server.schemas import ChatRequest, Message, Tool, check_size


def start_chat(generator: Generator, request: ChatRequest) -> Reply:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    params = request.sampling(
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
    )
    listed, choice = [each.model_dump() for each in request.tools], request.tool_choice
    check_size("tools", listed)
    tools = read_tools(listed, choice.model_dump() if isinstance(choice, Tool) else choice)
    variables = request.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
    effort: dict[str, Any] = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
    effort |= {"enable_thinking": False} if request.reasoning_effort == "none" else {}
    messages = list(map(_plain, request.messages))
    prompt = generator.read_chat(messages, variables | effort | request.chat_template_kwargs, tools)
    plan = prompt.reply
    assert plan
    if effort and not any(name in plan.protocol.template.source for name in effort):
        raise ApiError(400, "reasoning_effort is not supported by this model's chat template.", "reasoning_effort")
    stream = generator.start([prompt], params, request.stream)
    return Reply(request, [prompt], stream, lambda _: _Writer(generator, request, plan), "chat.completion")


def _plain(message: Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"A {message.role} message needs content.", "messages")
    return message.model_dump(exclude_none=True) | {"role": "system" if message.role == "developer" else message.role}


class _Writer:
    def __init__(self, generator: Generator, request: ChatRequest, plan: ReplyPlan) -> None:
        self._generator, self._request, self._is_first, self._calls = generator, request, True, 0
        self._end_ids = plan.protocol.end_ids(generator.eos_ids)

    def write(self, piece: Completion) -> dict[str, Any] | None:
        request, reason = self._request, piece.finish_reason
        message: dict[str, Any] = {"role": "assistant", "content": ""} if self._is_first else {}
        if piece.reasoning:  # clients read one or the other
            message |= {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}
        calls = self._calls_of(piece)
        if piece.text or calls:
            message["content"] = piece.text or None
        if calls:
            message["tool_calls"] = calls
        logprobs = {"content": self._logprobs(piece), "refusal": None} if request.logprobs else None
        self._is_first = False
        if not (message or logprobs or reason):
            return None
        choice = {"delta": message} if request.stream else {"message": message | {"refusal": None}}
        finish = "tool_calls" if self._calls and reason == "stop" else reason
        return choice | {"logprobs": logprobs, "finish_reason": finish}

    def _calls_of(self, piece: Completion) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for each in piece.tool_calls if self._request.parallel_tool_calls else piece.tool_calls[: 1 - self._calls]:
            function = {**each["function"], "arguments": json.dumps(each["function"]["arguments"], ensure_ascii=False)}
            calls.append({**({"index": self._calls} if self._request.stream else {}), **each, "function": function})
            self._calls += 1
        return calls

    def _logprobs(self, piece: Completion) -> list[dict[str, Any]]:
        generator, found = self._generator, []

        def described(token: int, logprob: float) -> dict[str, Any]:
            text, raw = generator.text_of(token), generator.bytes_of(token)
            return {"token": text, "logprob": finite(logprob), "bytes": [*raw]}

        for token, entry in zip(piece.token_ids, piece.logprobs or (), strict=True):
            best = sorted(entry.items(), key=lambda item: -item[1])[: self._request.top_logprobs]
            found.append(described(token, entry[token]) | {"top_logprobs": [described(*each) for each in best]})
        return found[:-1] if piece.finish_reason == "stop" and piece.token_ids[-1] in self._end_ids else found
