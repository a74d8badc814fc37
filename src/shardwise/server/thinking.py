"""Turning a model's reasoning on or off, and ending it at a budget."""

import asyncio
import re
from dataclasses import replace
from typing import Any

from shardwise.frontend.inputs.prompts import Encoded
from shardwise.frontend.outputs import Completion
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.server.generation import ReasoningBudget
from shardwise.server.generator import Generator

# DeepSeek's and Kimi's name for the switch. Other templates use that word for a message's reasoning.
_READS_THINKING = re.compile(r"(?<![\w.])thinking is (not )?defined")


def switches(template: str, is_on: bool) -> dict[str, Any]:
    return {"enable_thinking": is_on} | ({"thinking": is_on} if _READS_THINKING.search(template) else {})


class BudgetedStream:
    """Once the reasoning has used its budget, a second request goes on from its forced end, in the prefix cache."""

    def __init__(self, generator: Generator, prompt: Encoded, params: SamplingParams, budget: ReasoningBudget) -> None:
        self._generator, self._params, self._budget = generator, params, budget
        self._stream = generator.start([prompt], params, streaming=True)
        self._reasoning: list[str] = []
        self._tokens, self._is_due, self._is_free, self._is_cancelled = 0, False, False, False

    def cancel(self) -> None:
        self._is_cancelled = True
        self._stream.cancel()

    def poll(self) -> Completion | None:
        piece = None if self._is_due else self._stream.poll()
        return piece and self._counted(piece)

    async def __anext__(self) -> Completion:
        if self._is_due:
            self._stream.cancel()
            self._is_due, self._is_free = False, True
            await asyncio.to_thread(self._start_answer)
        return self._counted(await anext(self._stream))

    def _counted(self, piece: Completion) -> Completion:
        self._is_free |= bool(piece.text or piece.tool_calls or piece.finish_reason)
        if not self._is_free:
            self._tokens += len(piece.token_ids)
            self._reasoning.append(piece.reasoning or "")
            self._is_due = bool(piece.reasoning) and self._tokens >= self._budget.tokens
        return piece

    def _start_answer(self) -> None:
        prompt, params = self._budget.prompt_with("".join(self._reasoning)), self._params
        most = params.max_tokens and params.max_tokens - self._tokens
        least = params.min_tokens and max(0, params.min_tokens - self._tokens)
        self._stream = self._generator.start([prompt], replace(params, max_tokens=most, min_tokens=least), True)
        if self._is_cancelled:
            self._stream.cancel()
