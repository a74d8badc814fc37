"""Choosing the tokens of one window of audio, and dividing them at their timestamps."""

from threading import Event
from typing import Any, NamedTuple

import numpy as np

from shardwise.errors import ShardwiseError


class Sampler:
    """A logits processor that leaves `generate` one token to take. So a request has random numbers of its own, and can
    be cancelled at any token."""

    def __init__(self, temperature: float, generator: np.random.Generator, cancelled: Event | None) -> None:
        self.temperature, self._generator, self._cancelled = temperature, generator, cancelled
        self.tokens, self.logprobs = list[int](), list[float]()

    def __call__(self, _: Any, scores: Any) -> Any:
        if self._cancelled and self._cancelled.is_set():
            raise ShardwiseError("The request was cancelled.")
        logits = scores[0].numpy()
        noise = self.temperature * self._generator.gumbel(size=len(logits)) if self.temperature else 0
        self.tokens.append(token := int((logits + noise).argmax()))
        self.logprobs.append(float(log_softmax(logits)[token]))
        logits[:] = -np.inf
        logits[token] = 0
        return scores


def log_softmax(logits: Any) -> Any:
    if not np.isfinite(largest := logits.max()):
        raise ShardwiseError('The model gave logits that are not finite. Try dtype="float32".')
    return logits - largest - np.log(np.exp(logits - largest).sum())


class Span(NamedTuple):
    """Times count in timestamps from the window's start."""

    start: int
    end: int | None  # None if the speech goes on
    tokens: list[int]


def split_at_timestamps(tokens: list[int], first_timestamp: int) -> list[Span]:
    """Whisper writes <start> text <end> for each span. A last <start> without an end begins the next window."""
    spans, start, held = list[Span](), 0, list[int]()
    for token in tokens:
        held.append(token)
        if token < first_timestamp:
            continue
        if min(held) < first_timestamp:
            spans.append(Span(start, token - first_timestamp, held))
            held = []
        start = token - first_timestamp
    return [*spans, Span(start, None, held)] if held else spans
