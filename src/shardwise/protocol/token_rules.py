"""transformers' settings that bias or ban a token, mostly by the tokens before it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from shardwise.protocol.logit_bias import LogitBias
from shardwise.tensors.dtypes import Array

_FORCING = 1e30  # a bias beside which no other token counts


@dataclass(frozen=True)
class TokenRules:
    always: LogitBias | None = None
    at_start: LogitBias | None = None  # of the output
    after: Mapping[int, Mapping[tuple[int, ...], LogitBias]] = field(default_factory=dict)  # by length, then by prefix
    no_repeat_ngram_size: int = 0

    @classmethod
    def from_generation_config(
        cls, settings: Mapping[str, Any], eos_ids: Collection[int], first: int | None = None
    ) -> Self:
        """Without `no_repeat_ngram_size`, which a call may set. The output must start with any `first`."""
        biases = {tuple(ids): float(bias) for ids, bias in settings.get("sequence_bias", ())}
        banned = [tuple(ids) for ids in settings.get("bad_words_ids", ()) if len(ids) > 1 or ids[0] not in eos_ids]
        biases |= dict.fromkeys([*banned, *((each,) for each in settings.get("suppress_tokens", ()))], -math.inf)
        by_prefix: dict[tuple[int, ...], dict[int, float]] = {}
        for ids, bias in biases.items():
            by_prefix.setdefault(ids[:-1], {})[ids[-1]] = bias
        always, after = by_prefix.pop((), None), dict[int, dict[tuple[int, ...], LogitBias]]()
        for prefix, of_next in by_prefix.items():
            after.setdefault(len(prefix), {})[prefix] = LogitBias.of(of_next)
        at_start = dict.fromkeys(settings.get("begin_suppress_tokens", ()), -math.inf)
        at_start |= {} if first is None else {first: _FORCING}
        return cls(LogitBias.of(always) if always else None, LogitBias.of(at_start) if at_start else None, after)

    def banning(self, sequences: Iterable[tuple[int, ...]]) -> Self:
        """With the last token of each banned after those before it."""
        by_prefix: dict[tuple[int, ...], dict[int, float]] = {}
        for ids in sequences:
            by_prefix.setdefault(ids[:-1], {})[ids[-1]] = -math.inf
        always, after = self.always, {length: dict(each) for length, each in self.after.items()}
        for prefix, banned in by_prefix.items():
            if prefix:
                of_length = after.setdefault(len(prefix), {})
                of_length[prefix] = _joined(of_length.get(prefix), banned)
            else:
                always = _joined(always, banned)
        return replace(self, always=always, after=after)

    def __bool__(self) -> bool:
        return bool(self.always) or self.needs_tokens

    @property
    def needs_tokens(self) -> bool:
        return bool(self.at_start or self.after or self.no_repeat_ngram_size)

    def add_to(self, scores: Array, vocab_range: range, tokens: Sequence[int], is_start: bool) -> None:
        """`scores` are those of `vocab_range`, and `tokens` are the prompt and the output so far."""
        following = (by_prefix.get(tuple(tokens[-length:])) for length, by_prefix in self.after.items())
        for bias in filter(None, [self.always, self.at_start if is_start else None, *following]):
            bias.add_to(scores, vocab_range)
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            ids = np.array(tokens)
            ends = np.arange(size - 1, len(ids))  # of the n-grams so far
            for back in range(1, size):
                ends = ends[ids[ends - back] == ids[-back]]
            banned = ids[ends]
            scores[banned[(banned >= vocab_range.start) & (banned < vocab_range.stop)] - vocab_range.start] = -math.inf


def _joined(bias: LogitBias | None, more: dict[int, float]) -> LogitBias:
    return LogitBias.of((dict(zip(bias.ids.tolist(), bias.values.tolist(), strict=True)) if bias else {}) | more)
