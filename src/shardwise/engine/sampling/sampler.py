"""Choosing tokens when each rank has only its own part of the logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.sampling.noise import gumbel
from shardwise.engine.sampling.state import SamplingState
from shardwise.protocol import logprobs as distribution
from shardwise.protocol.logprobs import Summary, summarize
from shardwise.protocol.messages import Logprobs
from shardwise.tensors.dtypes import Array

_CANDIDATES = (256, 2048, 16384)  # for each rank; the first are usually enough to cover top_p


class Row(NamedTuple):
    """One position's logits, and what to do with them."""

    logits: Array
    state: SamplingState
    known: int | None  # the prompt's next token, to be scored; None to sample one
    logprobs: int | None


class Choice(NamedTuple):
    token: int | None  # None if the logits were not finite
    logprobs: Logprobs | None


class Sampler:
    """One exchange between the ranks for a step, and a few more if it has filters."""

    def __init__(self, group: ProcessGroup, vocab_range: range) -> None:
        self._group, self._vocab_range = group, vocab_range
        self._ruled_out: Array = np.empty(0, np.intp)

    def rule_out(self, places: Array) -> None:
        """From now on, no row samples these of its logits."""
        self._ruled_out = places

    def choose(self, rows: Sequence[Row]) -> list[Choice]:
        scores = {index: row.state.scores(row.logits) for index, row in enumerate(rows) if row.known is None}
        for each in scores.values() if len(self._ruled_out) else ():
            each[self._ruled_out] = -math.inf
        cutoffs = self._cutoffs(rows, scores)
        offers = [
            (self._best(row, scores.get(index), cutoffs.get(index)), self._summary(row))
            for index, row in enumerate(rows)
        ]
        choices = []
        for row, by_rank in zip(rows, zip(*gather(self._group, offers), strict=True), strict=True):
            bests, summaries = zip(*by_rank, strict=True)
            score, token, logit = max(bests, key=lambda best: best[0])  # of equals, the lowest id
            if not math.isfinite(score):
                choices.append(Choice(None, None))
            elif row.logprobs is None:
                choices.append(Choice(token, None))
            else:
                choices.append(Choice(token, distribution.logprobs(summaries, row.logprobs, token, logit)))
        return choices

    def _cutoffs(self, rows: Sequence[Row], scores: dict[int, Array]) -> dict[int, float]:
        cutoffs: dict[int, float] = {}
        for candidates in (*_CANDIDATES, len(self._vocab_range)):
            samplings = {i: rows[i].state.sampling for i in scores if rows[i].state.is_filtered and i not in cutoffs}
            if not samplings:
                break
            own = [summarize(scores[i], 0, sampling.top_k or candidates) for i, sampling in samplings.items()]
            for index, *parts in zip(samplings, *gather(self._group, own), strict=True):
                if (cutoff := distribution.cutoff(parts, samplings[index])) is not None:
                    cutoffs[index] = cutoff
        return cutoffs

    def _best(self, row: Row, scores: Array | None, cutoff: float | None) -> tuple[float, int, float]:
        """This rank's best score, its token and that token's logit. An infinite score reports broken logits."""
        first, nothing = self._vocab_range.start, (-math.inf, 0, 0.0)
        if not row.logits.max(initial=0) < math.inf:
            return math.inf, 0, 0.0
        if row.known is not None:
            return (0.0, row.known, float(row.logits[row.known - first])) if row.known in self._vocab_range else nothing
        assert scores is not None
        state, allowed = row.state, None
        if state.sampling.temperature:
            allowed = np.arange(len(scores)) if cutoff is None else np.flatnonzero(scores >= cutoff)
            scores = scores[allowed] + gumbel(state.sampling.seed, state.request.index, state.position, allowed + first)
        if not len(scores):
            return nothing
        place = int(scores.argmax())
        best = place if allowed is None else int(allowed[place])
        return float(scores[place]), first + best, float(row.logits[best])

    def _summary(self, row: Row) -> Summary | None:
        return None if row.logprobs is None else summarize(row.logits, self._vocab_range.start, row.logprobs)
