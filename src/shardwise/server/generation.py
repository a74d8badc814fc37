"""What every API's request for text comes to: prompts, sampling options, and a writer of the reply."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shardwise.frontend.inputs.prompts import Encoded
from shardwise.frontend.outputs import Completion
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.server.api_error import ApiError

Event = dict[str, Any] | str  # a string is sent as it is
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Usage:
    def __init__(self, prompts: Sequence[Encoded]) -> None:
        self.prompt = sum(len(each.ids) for each in prompts)
        self.cached = self.generated = self.reasoning = self.drafted = self.accepted = 0
        self._begun: set[int] = set()

    def add(self, piece: Completion) -> None:
        if not piece.index and piece.prompt_index not in self._begun:  # its other samples reuse the first one's work
            self._begun.add(piece.prompt_index)
            self.cached += piece.cached_tokens
        self.generated += len(piece.token_ids)
        self.reasoning += piece.reasoning_tokens
        self.drafted += piece.drafted
        self.accepted += piece.accepted


class ReplyWriter(Protocol):
    """Of one reply, in one API's shape. `usage` counts the pieces so far."""

    def whole(self, pieces: Sequence[Completion], usage: Usage) -> dict[str, Any]:
        """The body, instead of any events."""

    def begin(self, usage: Usage) -> Iterable[Event]: ...

    def add(self, piece: Completion, usage: Usage) -> Iterable[Event]: ...

    def end(self, usage: Usage) -> Iterable[Event]: ...

    def fail(self, error: ApiError) -> Iterable[Event]: ...

    def keep_alive(self) -> Iterable[Event]:
        """To send with the comment, for clients that count only events as signs of life."""


@dataclass(frozen=True)
class ReasoningBudget:
    tokens: int
    prompt_with: Callable[[str], Encoded]  # the prompt again, followed by this reasoning and its end


@dataclass(frozen=True)
class Generation:
    prompts: Sequence[Encoded]
    params: SamplingParams
    writer: ReplyWriter
    is_streamed: bool
    needs_each_token: bool = False  # also for a reply that is not streamed
    budget: ReasoningBudget | None = None


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
