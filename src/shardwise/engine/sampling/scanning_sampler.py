"""Choosing tokens while a backend's threads make the passes over the logits. `Sampler` is its twin."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from shardwise.backends.sampling import Draw, LogitScanner, Penalties, Survey
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.sampling.noise import key_of
from shardwise.engine.sampling.sampler import Choice, Row
from shardwise.protocol.messages import Logprobs, SamplingMetadata
from shardwise.tensors.dtypes import Array

T = TypeVar("T")
_Surveyed = tuple[float, list[int], list[float]]  # a rank's logsumexp, and the ids and values of its highest scores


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

    The other threads wait for this code, so it avoids NumPy calls, which are slow after a step has emptied the caches.
    """

    def __init__(self, scanner: LogitScanner, group: ProcessGroup, vocab_range: range) -> None:
        self._scanner, self._group, self._vocab_range = scanner, group, vocab_range
        self._is_alone = False  # until its first exchange shows that it is
        self._buffers: list[Array] = []  # for adjusted logits; new ones would cost page faults in every step

    def rule_out(self, places: Array) -> None:
        self._scanner.rule_out(places.tolist())

    def choose(self, rows: Sequence[Row]) -> list[Choice]:
        draws = dict(enumerate(map(_draw_for, rows, self._scores(rows))))
        self._set_cutoffs(rows, draws)
        winners: dict[int, _Offer] = {}
        while draws:
            winners |= self._winners(rows, draws)
            draws = self._redraws(rows, draws, winners)
        tokens = {index: each.token for index, each in winners.items() if math.isfinite(each.noisy_score)}
        counts = {index: count for index in tokens if (count := rows[index].logprobs) is not None}
        surveyed = self._survey([Survey(rows[index].logits, False, 1.0, count) for index, count in counts.items()])
        logprobs = {
            index: _logprobs(parts, count, winners[index])
            for (index, count), parts in zip(counts.items(), surveyed, strict=True)
        }
        return [Choice(tokens.get(index), logprobs.get(index)) for index in range(len(rows))]

    def _scores(self, rows: Sequence[Row]) -> list[Array]:
        """Each row's adjusted logits. A bias comes before the penalties, so NumPy does all of a row that has one."""
        scores, penalties = [row.logits for row in rows], dict[int, Penalties]()
        for index, row in enumerate(rows):
            if row.known is not None or not row.state.is_adjusted:
                continue
            if row.state.has_bias:
                scores[index] = row.state.adjusted(row.logits)
                continue
            if len(penalties) == len(self._buffers):
                self._buffers.append(np.empty(len(self._vocab_range), np.float32))
            scores[index] = self._buffers[len(penalties)]
            penalties[index] = _penalties_for(row, scores[index])
        if penalties:
            self._scanner.penalize(list(penalties.values()))
        for index in penalties:
            rows[index].state.restrict(scores[index])
        return scores

    def _set_cutoffs(self, rows: Sequence[Row], draws: dict[int, Draw]) -> None:
        """Those of top_k, of min_p, and of top_p after top_k, which all follow from a few highest scores."""
        samplings = {i: rows[i].state.sampling for i, draw in draws.items() if draw.temperature}
        samplings = {i: each for i, each in samplings.items() if each.top_k or each.min_p}
        width = len(self._vocab_range)
        surveys = [Survey(draws[i].scores, True, s.temperature, min(s.top_k or 1, width)) for i, s in samplings.items()]
        for (index, sampling), parts in zip(samplings.items(), self._survey(surveys), strict=True):
            draws[index] = draws[index]._replace(cutoff=_cutoff(parts, sampling))

    def _winners(self, rows: Sequence[Row], draws: dict[int, Draw]) -> dict[int, _Offer]:
        bests = zip(draws, self._scanner.draw(list(draws.values())), strict=True)
        offers = [tuple(self._offer(rows[index], draws[index], *best)) for index, best in bests]  # they pickle faster
        by_row = zip(draws, *self._gather(offers), strict=True)
        return {index: _Offer(*max(each, key=itemgetter(0))) for index, *each in by_row}  # of equals, the first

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
        masses = [_log_mass(parts) for parts in self._survey(surveys)]
        return {
            index: draw._replace(cutoff=math.nextafter(winners[index].score / draw.temperature, math.inf))
            for (index, draw), total, above in zip(checked.items(), masses[::2], masses[1::2], strict=True)
            if above > -math.inf and math.exp(above - total) >= rows[index].state.sampling.top_p
        }

    def _survey(self, surveys: list[Survey]) -> list[Sequence[_Surveyed]]:
        """For each, every rank's result."""
        if not surveys:
            return []
        first = self._vocab_range.start
        own = [
            (log_mass, [first + column for column in columns], scores)
            for log_mass, columns, scores in self._scanner.survey(surveys)
        ]
        return list(zip(*self._gather(own), strict=True))

    def _gather(self, own: T) -> list[T]:
        by_rank = [own] if self._is_alone else gather(self._group, own)
        self._is_alone = len(by_rank) == 1
        return by_rank


def _log_mass(parts: Sequence[_Surveyed]) -> float:
    masses = [mass for mass, _, _ in parts]
    peak = max(masses)
    return peak + math.log(sum(math.exp(mass - peak) for mass in masses)) if math.isfinite(peak) else peak


def _cutoff(parts: Sequence[_Surveyed], sampling: SamplingMetadata) -> float:
    scores = sorted([score for _, _, own in parts for score in own], reverse=True)[: sampling.top_k or 1]
    peak, lowest = scores[0], scores[-1] if sampling.top_k else -math.inf
    if sampling.top_k and sampling.top_p < 1:
        masses = list(accumulate([math.exp(score - peak) for score in scores]))
        lowest = scores[bisect_left(masses, sampling.top_p * masses[-1])]
    return max(lowest, peak + math.log(sampling.min_p)) if sampling.min_p else lowest


def _logprobs(parts: Sequence[_Surveyed], count: int, winner: _Offer) -> Logprobs:
    """That of the winner, then those of the `count` likeliest."""
    total = _log_mass(parts)
    best = sorted((-score, token) for _, ids, scores in parts for token, score in zip(ids, scores, strict=True))
    return {winner.token: winner.logit - total} | {token: -negated - total for negated, token in best[:count]}


def _penalties_for(row: Row, scores: Array) -> Penalties:
    sampling = row.state.sampling
    repetition, presence, frequency = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    seen = list(row.state.seen) if repetition != 1 else []
    counts: Mapping[int, int] = row.state.generated if presence or frequency else {}
    return Penalties(row.logits, scores, seen, repetition, list(counts), list(counts.values()), presence, frequency)


def _draw_for(row: Row, scores: Array) -> Draw:
    if row.known is not None:
        return Draw(row.logits, row.logits)  # only to learn whether they are broken
    state = row.state
    if not state.sampling.temperature:
        return Draw(row.logits, scores)
    key = key_of(state.sampling.seed, state.request.index, state.position)
    return Draw(row.logits, scores, state.sampling.temperature, key=key)
