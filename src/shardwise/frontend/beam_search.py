"""Beam search for one prompt. It makes the choices that transformers makes."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, cast

import numpy as np

from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.frontend.outputs import Completion, OutputProcessor, join
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.protocol import logprobs as distribution
from shardwise.protocol.messages import FinishReason, Logprobs, Request, SamplingMetadata, Update
from shardwise.tensors.dtypes import Array

_MOST_LISTED = 512  # past this, a whole row of logits is cheaper than a list of its best


@dataclass(frozen=True)
class _Beam:
    tokens: list[int]
    logprobs: list[Logprobs]
    score: float  # the sum over its tokens
    text: OutputProcessor | None  # only to find stop strings
    is_finished: bool = False


class _Candidate(NamedTuple):
    score: float
    beam: int
    token: int
    logprobs: Logprobs


class BeamSearch:
    """`blank` is the output processor that a plain request for the prompt would have. It is only ever forked."""

    def __init__(self, blank: OutputProcessor, params: SamplingParams, vocabulary: int, tokenless: Array) -> None:
        self._tokenless, self._length_penalty = tokenless, cast(float, params.length_penalty)
        self._blank, self._params, self._sampling = blank, params, blank.request.sampling
        self.images = blank.images
        self.running = [_Beam([], [], 0.0, blank if blank.stops else None)]
        self._finished: list[_Beam] = []  # best first
        self._candidates: list[Iterator[_Candidate]] = []  # each beam's, best first
        stop_ids = len(self._sampling.stop_ids)
        self._considered = max(2, 1 + stop_ids) * params.num_beams  # so many that enough go on, whichever of them stop
        listed = max(self._considered + stop_ids, self._sampling.logprobs or 0) + len(tokenless)
        may_reorder = self._sampling.logit_bias or self._sampling.rules or self._sampling.repetition_penalty != 1
        step = replace(blank.request, incremental=False, is_continued=True)
        if may_reorder or listed > _MOST_LISTED:
            self._step = replace(step, sampling=SamplingMetadata(), wants="next_logits")
        else:
            self._step = replace(step, sampling=SamplingMetadata(max_tokens=1, logprobs=min(listed, vocabulary)))

    @property
    def keys(self) -> list[tuple[int, int]]:
        return [(self._blank.prompt_index, index) for index in range(self._params.n)]

    def request(self, request_id: int, beam: int) -> Request:
        return replace(self._step, id=request_id, prompt=self._step.prompt + self.running[beam].tokens)

    def offer(self, beam: int, update: Update) -> None:
        """Keeps the best continuations of a running beam, given the answer to its request."""
        if not self.running[beam].tokens:
            self._blank.cached_tokens = update.cached_tokens
        ids, logprobs = _row(update)
        scores = self._adjusted(ids, logprobs, self.running[beam].tokens)
        wanted = self._sampling.logprobs
        top = {} if wanted is None else {int(ids[i]): float(logprobs[i]) for i in _best(logprobs, wanted)}
        best, base = _best(scores, self._considered), self.running[beam].score
        self._candidates.append(  # made on demand, since many stop ids make them millions
            _Candidate(base + float(score), beam, int(token), {int(token): float(logprob)} | top)
            for token, score, logprob in zip(ids[best], scores[best], logprobs[best], strict=True)
            if score > -math.inf
        )

    def advance(self) -> list[Completion]:
        """Once every running beam has been offered. Returns the results if that ends the search."""
        count, running = self._params.num_beams, list[_Beam]()
        candidates = heapq.merge(*self._candidates, key=lambda each: (-each.score, each.beam, each.token))
        for rank, candidate in enumerate(islice(candidates, self._considered)):
            beam = self._extended(candidate)
            if not beam.is_finished:
                running.append(beam)
            elif rank < count:
                self._finished.append(beam)
            if len(running) == count or (rank >= count and len(beam.tokens) == self._sampling.max_tokens):
                break
        self._finished = sorted(self._finished, key=self._final_score, reverse=True)[:count]
        self.running, self._candidates = running if running and self._may_improve(running[0]) else [], []
        return [] if self.running else self._results()

    def _adjusted(self, ids: Array, logprobs: Array, tokens: list[int]) -> Array:
        """Unlike in sampling, bias and penalty act after the softmax. With any, `ids` are all, in order."""
        sampling, scores = self._sampling, logprobs.copy()
        if sampling.logit_bias:
            sampling.logit_bias.add_to(scores, range(len(scores)))
        if sampling.rules:
            sampling.rules.add_to(scores, range(len(scores)), self._blank.prompt_ids + tokens, not tokens)
        if sampling.repetition_penalty != 1:
            distribution.penalize_repeats(scores, {*self._blank.prompt_ids, *tokens}, sampling.repetition_penalty)
        if len(tokens) < sampling.min_tokens:
            scores[np.isin(ids, list(sampling.stop_ids))] = -math.inf
        if len(self._tokenless):
            scores[np.isin(ids, self._tokenless)] = -math.inf
        return scores

    def _extended(self, candidate: _Candidate) -> _Beam:
        parent, token = self.running[candidate.beam], candidate.token
        tokens, text = [*parent.tokens, token], None
        reason = self._reason_by_ids(tokens)
        if parent.text and not reason:
            text = parent.text.fork(0)
            piece = text.add(Update(0, [token]))
            reason = piece.finish_reason if piece else None
        return _Beam(tokens, [*parent.logprobs, candidate.logprobs], candidate.score, text, reason is not None)

    def _final_score(self, beam: _Beam) -> float:
        return beam.score / math.pow(len(beam.tokens), self._length_penalty)

    def _may_improve(self, best: _Beam) -> bool:
        if len(self._finished) < self._params.num_beams:
            return True
        if self._params.early_stopping is True:
            return False
        is_exact = self._params.early_stopping == "never" and self._length_penalty > 0
        length = self._sampling.max_tokens if is_exact else len(best.tokens)
        return best.score / math.pow(length, self._length_penalty) > self._final_score(self._finished[-1])

    def _results(self) -> list[Completion]:
        if len(self._finished) < self._params.n:
            raise InvalidArgument(
                f"n is {self._params.n}, but beam search found only {len(self._finished)} texts. "
                "Lower n, or rule out fewer tokens."
            )
        return [self._completion(*each) for each in enumerate(self._finished[: self._params.n])]

    def _completion(self, index: int, beam: _Beam) -> Completion:
        updates = [Update(0, [token], [entry]) for token, entry in zip(beam.tokens, beam.logprobs, strict=True)]
        updates[-1].finish_reason = self._reason_by_ids(beam.tokens)  # the output processor finds a stop string again
        return join([piece for piece in map(self._blank.fork(index).add, updates) if piece])

    def _reason_by_ids(self, tokens: list[int]) -> FinishReason | None:
        if tokens[-1] in self._sampling.stop_ids:
            return "stop"
        return "length" if len(tokens) == self._sampling.max_tokens else None


def _row(update: Update) -> tuple[Array, Array]:
    """Token ids, and their log-probabilities."""
    if not update.arrays:
        [listed] = update.logprobs
        return np.array(list(listed)), np.array(list(listed.values()))
    [logits] = update.arrays[-1]
    if not math.isfinite(total := distribution.summarize(logits, 0, 0).log_mass):
        raise ShardwiseError('The logits hold NaN or infinity. In float16, try dtype="bfloat16" or "float32".')
    return np.arange(len(logits)), logits.astype(np.float64) - total


def _best(scores: Array, count: int) -> Array:
    """Their places, best first."""
    places = np.argpartition(scores, -count)[-count:] if 0 < count < len(scores) else np.arange(len(scores))[:count]
    return places[np.lexsort((places, -scores[places]))]
