"""Choosing tokens when each rank has only its own part of the logits."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.sampling.grammar import Constraint
from shardwise.engine.sampling.noise import gumbel
from shardwise.protocol import logprobs as distribution
from shardwise.protocol.grammar_compiler import Grammars
from shardwise.protocol.logprobs import Summary, summarize
from shardwise.protocol.messages import Logprobs, Request
from shardwise.tensors.dtypes import Array

_CANDIDATES = (256, 2048, 16384)  # for each rank; the first are usually enough to cover top_p


class SamplingState:
    """A request's sampling state on one rank."""

    def __init__(self, request: Request, vocab_range: range, grammars: Grammars | None = None) -> None:
        self.request, self.sampling, self._vocab_range = request, request.sampling, vocab_range
        self.position = len(request.prompt)  # of the next token
        history = request.prompt if self.sampling.decoder_start is None else [self.sampling.decoder_start]
        self.tokens = list(history)  # a fork has them only if its rules need them
        self.identity = object()  # it changes when a device's record of this state is out of date
        self.pick: Pick | None = None  # its settings, once a device has sampled for it
        self._grammars, sampling = grammars, self.sampling
        penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        self.has_penalties = penalties != (1, 0, 0)
        penalized = history if self.sampling.repetition_penalty != 1 else ()
        # These hold only this rank's tokens, by their index in its logits.
        self.stops = [self._local(token) for token in self.sampling.stop_ids if token in vocab_range]
        self.seen = {self._local(token) for token in penalized if token in vocab_range}
        self.generated: Counter[int] = Counter()
        grammar = self.sampling.grammar
        self.constraint = Constraint(grammars, grammar, self.sampling.stop_ids) if grammars and grammar else None
        self._needs_tokens = bool(self.sampling.rules and self.sampling.rules.needs_tokens)
        self.has_changing_bias = self._needs_tokens or self.constraint is not None

    @property
    def is_filtered(self) -> bool:
        sampling = self.sampling
        return bool(sampling.temperature and (sampling.top_k or sampling.top_p < 1 or sampling.min_p))

    def over(self, vocab_range: range) -> "SamplingState":
        """A new one, for a draft's part of the vocabulary."""
        return SamplingState(self.request, vocab_range, self._grammars)

    def after(self, token: int) -> "SamplingState":
        """A fork that has accepted a draft token."""
        fork = copy.copy(self)
        fork.tokens, fork.identity = self.tokens.copy() if self._needs_tokens else [], object()
        fork.generated = self.generated.copy() if self.has_penalties else Counter()
        fork.seen = self.seen.copy() if self.has_penalties else set()
        fork.constraint = self.constraint and self.constraint.copy()
        fork.accept(token)
        return fork

    def accept(self, token: int) -> None:
        self.position += 1
        self.tokens.append(token)
        if self.constraint:
            self.constraint.accept(token)
        if self.has_penalties and token in self._vocab_range:
            self.seen.add(self._local(token))
            self.generated[self._local(token)] += 1

    def ruled_out(self) -> Array:
        assert self.constraint
        return self.constraint.ruled_out(self._vocab_range)

    def add_bias(self, scores: Array) -> None:
        if self.sampling.logit_bias:
            self.sampling.logit_bias.add_to(scores, self._vocab_range)
        if self.sampling.rules is not None:
            self.sampling.rules.add_to(
                scores, self._vocab_range, self.tokens, self.position == len(self.request.prompt)
            )

    def scores(self, logits: Array) -> Array:
        """A copy of the adjusted logits, after the temperature."""
        adjusted, temperature = self.adjusted(logits), self.sampling.temperature
        return adjusted.astype(np.float64) / temperature if temperature else adjusted.astype(np.float32)

    @property
    def has_bias(self) -> bool:
        return bool(self.sampling.logit_bias) or self.sampling.rules is not None

    @property
    def is_adjusted(self) -> bool:
        return self.has_bias or self.has_penalties or self._bars_stops or self.constraint is not None

    @property
    def _bars_stops(self) -> bool:
        return self.position - len(self.request.prompt) < self.sampling.min_tokens

    def adjusted(self, logits: Array) -> Array:
        """The logits after bias, penalties, min_tokens and the grammar. They are copied only if those change them."""
        if not self.is_adjusted:
            return logits
        sampling = self.sampling
        scores: Array = logits.astype(np.float32)
        self.add_bias(scores)
        if sampling.repetition_penalty != 1:
            distribution.penalize_repeats(scores, self.seen, sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self.generated.values(), np.float64)
            scores[list(self.generated)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        self.restrict(scores)
        return scores

    def restrict(self, scores: Array) -> None:
        """To the tokens that min_tokens and the grammar allow."""
        if self._bars_stops:
            scores[self.stops] = -math.inf
        if self.constraint:
            scores[self.ruled_out()] = -math.inf

    def _local(self, token: int) -> int:
        return token - self._vocab_range.start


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
