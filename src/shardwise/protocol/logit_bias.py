"""A logit bias as arrays, of which each process has one copy, however many sequences use it."""

import secrets
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwise.tensors.dtypes import Array

_received = weakref.WeakValueDictionary[int, "LogitBias"]()


class LogitBias:
    def __init__(self, ids: Array, values: Array, key: int) -> None:
        self.ids, self.values, self._key = ids, values, key
        self._parts: dict[range, tuple[Array | slice, Array]] = {}

    @staticmethod
    def of(biases: Mapping[int, float]) -> "LogitBias":
        ids, values = np.fromiter(biases, np.intp), np.fromiter(biases.values(), np.float64)
        return LogitBias(ids, values, secrets.randbits(128))

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.ids, self.values, self._key)

    def add_to(self, scores: Array, vocab_range: range) -> None:
        """`scores` are those of these tokens."""
        if vocab_range not in self._parts:
            self._parts[vocab_range] = self._part(vocab_range)
        places, values = self._parts[vocab_range]
        scores[places] += values

    def _part(self, vocab_range: range) -> tuple[Array | slice, Array]:
        is_own = (self.ids >= vocab_range.start) & (self.ids < vocab_range.stop)
        places, values = self.ids[is_own] - vocab_range.start, self.values[is_own]
        if len(places) < len(vocab_range) // 8:
            return places, values
        return slice(None), np.bincount(places, values, len(vocab_range))  # adding a whole row is faster


def _receive(ids: Array, values: Array, key: int) -> LogitBias:
    return _received.setdefault(key, LogitBias(ids, values, key))
