"""Replies that are a row of blocks, each opened, filled and closed in turn: reasoning, text and tool calls."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal

from shardwise.frontend.chat.tools import ToolCall
from shardwise.frontend.outputs import Completion
from shardwise.server.generation import Event, Usage

Kind = Literal["reasoning", "text"]


class BlockWriter(ABC):
    """A reply that is not streamed is what its events would add up to."""

    def __init__(self, takes_several_calls: bool, shows_reasoning: bool = True) -> None:
        self._takes_several_calls, self._shows_reasoning = takes_several_calls, shows_reasoning
        self._kind: Kind | None = None  # of the open block
        self._texts: list[str] = []
        self._has_calls = False
        self._last: Completion | None = None
        self._blocks: list[dict[str, Any]] = []  # that are closed

    def whole(self, pieces: Sequence[Completion], usage: Usage) -> dict[str, Any]:
        deque(chain.from_iterable(self.add(each, usage) for each in pieces), maxlen=0)
        return self._finished(usage)

    def add(self, piece: Completion, usage: Usage) -> Iterator[Event]:
        self._last = piece
        if piece.reasoning and self._shows_reasoning:
            yield from self._extend("reasoning", piece.reasoning)
        if piece.text:
            yield from self._extend("text", piece.text)
        for call in piece.tool_calls:
            if self._takes_several_calls or not self._has_calls:
                self._has_calls = True
                yield from self._close_open_block()
                yield from self._call(call)
        if piece.finish_reason:
            yield from self._close_open_block()

    @property
    def _is_cut(self) -> bool:
        return self._last is not None and self._last.finish_reason == "length"

    def _extend(self, kind: Kind, text: str) -> Iterator[Event]:
        if kind != self._kind:
            yield from self._close_open_block()
            self._kind = kind
            yield from self._open(kind)
        self._texts.append(text)
        yield from self._delta(kind, text)

    def _close_open_block(self) -> Iterator[Event]:
        if self._kind:
            yield from self._close(self._kind, "".join(self._texts))
            self._kind, self._texts = None, []

    @abstractmethod
    def _open(self, kind: Kind) -> Iterable[Event]: ...

    @abstractmethod
    def _delta(self, kind: Kind, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def _close(self, kind: Kind, text: str) -> Iterable[Event]:
        """It adds the block to `_blocks`, as `_call` does."""

    @abstractmethod
    def _call(self, call: ToolCall) -> Iterable[Event]: ...

    @abstractmethod
    def _finished(self, usage: Usage) -> dict[str, Any]: ...
