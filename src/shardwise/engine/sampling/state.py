"""What a rank keeps of each request in order to sample for it."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from shardwise.backends.sampling import Pick
from shardwise.engine.sampling.grammar import Constraint
from shardwise.protocol.grammar_compiler import Grammars
from shardwise.protocol.logprobs import penalize_repeats
from shardwise.protocol.messages import Request, SamplerOrder, Step, Tokenless, Vocabulary
from shardwise.tensors.dtypes import Array


class SamplingState:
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
            penalize_repeats(scores, self.seen, sampling.repetition_penalty)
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


class SamplingStates(dict[int, SamplingState]):
    """By request, with the grammars that they share."""

    def __init__(self, vocab_range: range, rule_outs: Sequence[Callable[[Array], None]]) -> None:
        """`rule_outs` are those of the models that sample with them."""
        self._vocab_range, self._rule_outs = vocab_range, rule_outs
        self._grammars: Grammars | None = None

    def learn(self, order: SamplerOrder) -> None:
        if isinstance(order, Vocabulary):
            self._grammars = Grammars(order)
        elif isinstance(order, Tokenless):
            for rule_out in self._rule_outs:
                rule_out(order.ids)
        elif self._grammars:
            self._grammars.compile_ahead(order.text)

    def begin(self, step: Step) -> None:
        for request_id in step.closed:
            del self[request_id]
        for request in step.opened:
            self[request.id] = SamplingState(request, self._vocab_range, self._grammars)
