"""Choosing tokens while a backend's threads make the passes over the logits. `Sampler` is its twin."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwise.backends.sampling import Draw, LogitScanner, Survey
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.sampling.noise import key_of
from shardwise.engine.sampling.sampler import Choice, Row
from shardwise.protocol import logprobs as distribution
from shardwise.protocol.logprobs import Summary
from shardwise.tensors.dtypes import Array


class _Offer(NamedTuple):
    """A rank's best token."""

    noisy_score: float  # infinite if the logits are broken
    token: int = 0
    logit: float = 0.0
    score: float = 0.0  # before the temperature


class ScanningSampler:
    """It never sorts a row. For top_p alone, it draws first and then checks that the token is in the nucleus.

    If it is not, the next draw is among the higher scores. Those include the whole nucleus, and the noise stays the
    same, so the first token that passes is the best of the nucleus. Each draw halves the mass that is left, on average.
    """

    def __init__(self, scanner: LogitScanner, group: ProcessGroup, vocab_range: range) -> None:
        self._scanner, self._group, self._vocab_range = scanner, group, vocab_range

    def rule_out(self, places: Array) -> None:
        self._scanner.rule_out(places.tolist())

    def choose(self, rows: Sequence[Row]) -> list[Choice]:
        draws = {index: _draw_for(row) for index, row in enumerate(rows)}
        self._set_cutoffs(rows, draws)
        winners: dict[int, _Offer] = {}
        while draws:
            winners |= self._winners(rows, draws)
            draws = self._redraws(rows, draws, winners)
        tokens = {index: each.token for index, each in winners.items() if math.isfinite(each.noisy_score)}
        counts = {index: count for index in tokens if (count := rows[index].logprobs) is not None}
        summaries = self._summaries([Survey(rows[index].logits, False, 1.0, count) for index, count in counts.items()])
        logprobs = {
            index: distribution.logprobs(parts, count, tokens[index], winners[index].logit)
            for (index, count), parts in zip(counts.items(), summaries, strict=True)
        }
        return [Choice(tokens.get(index), logprobs.get(index)) for index in range(len(rows))]

    def _set_cutoffs(self, rows: Sequence[Row], draws: dict[int, Draw]) -> None:
        """Those of top_k, of min_p, and of top_p after top_k, which all follow from a few highest scores."""
        samplings = {i: rows[i].state.sampling for i, draw in draws.items() if draw.temperature}
        samplings = {i: each for i, each in samplings.items() if each.top_k or each.min_p}
        width = len(self._vocab_range)
        surveys = [Survey(draws[i].scores, True, s.temperature, min(s.top_k or 1, width)) for i, s in samplings.items()]
        for (index, sampling), parts in zip(samplings.items(), self._summaries(surveys), strict=True):
            cutoff = distribution.cutoff(parts, sampling if sampling.top_k else replace(sampling, top_p=1.0))
            assert cutoff is not None
            draws[index] = draws[index]._replace(cutoff=cutoff)

    def _winners(self, rows: Sequence[Row], draws: dict[int, Draw]) -> dict[int, _Offer]:
        bests = self._scanner.draw(list(draws.values()))
        offers = [self._offer(rows[index], draws[index], *best) for index, best in zip(draws, bests, strict=True)]
        by_row = zip(draws, *gather(self._group, offers), strict=True)
        return {
            index: max(each, key=lambda offer: offer.noisy_score) for index, *each in by_row
        }  # of equals, the first

    def _offer(self, row: Row, draw: Draw, noisy_score: float, column: int) -> _Offer:
        if row.known is not None and noisy_score < math.inf:
            noisy_score, column = (
                0.0 if row.known in self._vocab_range else -math.inf,
                row.known - self._vocab_range.start,
            )
        if not math.isfinite(noisy_score):
            return _Offer(noisy_score)
        return _Offer(noisy_score, self._vocab_range[column], draw.logits.item(column), draw.scores.item(column))

    def _redraws(self, rows: Sequence[Row], draws: dict[int, Draw], winners: dict[int, _Offer]) -> dict[int, Draw]:
        """For the rows whose winner is outside the nucleus: the tokens above it already cover top_p."""
        checked = {
            index: draw
            for index, draw in draws.items()
            if draw.temperature and math.isfinite(winners[index].noisy_score)
            if (sampling := rows[index].state.sampling).top_p < 1 and not sampling.top_k
        }
        surveys = [
            Survey(draw.scores, True, draw.temperature, floor=floor)
            for index, draw in checked.items()
            for floor in (-math.inf, winners[index].score)
        ]
        masses = [distribution.log_mass(parts) for parts in self._summaries(surveys)]
        return {
            index: draw._replace(cutoff=math.nextafter(winners[index].score / draw.temperature, math.inf))
            for (index, draw), total, above in zip(checked.items(), masses[::2], masses[1::2], strict=True)
            if above > -math.inf and math.exp(above - total) >= rows[index].state.sampling.top_p
        }

    def _summaries(self, surveys: list[Survey]) -> list[list[Summary]]:
        """For each, every rank's."""
        if not surveys:
            return []
        first, width = self._vocab_range.start, len(self._vocab_range)
        own = [
            (log_mass, [first + column for column in columns], scores, len(columns) == width)
            for log_mass, columns, scores in self._scanner.survey(surveys)
        ]
        return [
            [Summary(mass, np.array(ids, np.intp), np.array(scores), complete) for mass, ids, scores, complete in parts]
            for parts in zip(*gather(self._group, own), strict=True)
        ]


def _draw_for(row: Row) -> Draw:
    if row.known is not None:
        return Draw(row.logits, row.logits)  # only to learn whether they are broken
    state, scores = row.state, row.state.adjusted(row.logits)
    if not state.sampling.temperature:
        return Draw(row.logits, scores)
    key = key_of(state.sampling.seed, state.request.index, state.position)
    return Draw(row.logits, scores, state.sampling.temperature, key=key)
