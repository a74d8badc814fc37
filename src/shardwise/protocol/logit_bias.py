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

    def add_to(self, scores: Array, words: range) -> None:
        """`scores` are those of these tokens."""
        if words not in self._parts:
            self._parts[words] = self._part(words)
        places, values = self._parts[words]
        scores[places] += values

    def _part(self, words: range) -> tuple[Array | slice, Array]:
        is_own = (self.ids >= words.start) & (self.ids < words.stop)
        places, values = self.ids[is_own] - words.start, self.values[is_own]
        if len(places) < len(words) // 8:
            return places, values
        return slice(None), np.bincount(places, values, len(words))  # adding a whole row is faster


def _receive(ids: Array, values: Array, key: int) -> LogitBias:
    return _received.setdefault(key, LogitBias(ids, values, key))
