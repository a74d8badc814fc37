"""Counting the tokens of a reply's reasoning."""

from bisect import bisect_left
from collections.abc import Callable

from shardwise.frontend.chat.parser import Delta


class ReasoningCounter:
    """Those from the reply's start to the end of `closing`, however the tokens are grouped as they arrive."""

    def __init__(self, closing: str) -> None:
        self._closing, self._tail, self._uncounted = closing, "", 0
        self._has_reasoning = self._is_over = False

    def add(self, tokens: list[int], text: str, delta: Delta, text_of: Callable[[list[int]], str]) -> int:
        """`text` is theirs, and `delta` what the parser made of it."""
        if self._is_over:
            return 0
        self._has_reasoning |= bool(delta.reasoning)
        count, tail = len(tokens), self._tail
        self._tail = (tail + text)[-len(self._closing) :]
        if self._closing in tail + text:
            self._is_over = True
            count = bisect_left(range(count), True, key=lambda end: self._closing in tail + text_of(tokens[:end]))
        elif delta.content or delta.calls:
            self._is_over = True
            return 0
        count += self._uncounted
        self._uncounted = 0 if self._has_reasoning else count  # they may yet turn out to begin an answer
        return count - self._uncounted
