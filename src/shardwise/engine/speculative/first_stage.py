"""Drafting on the first of several stages, since draft tokens must pass through them all."""

from collections.abc import Sequence

from shardwise.engine.sampling.sampler import SamplingState
from shardwise.engine.speculative.drafters import Drafter
from shardwise.protocol.grammar_compiler import Grammars
from shardwise.protocol.messages import SamplerOrder, Step, Tokenless, Update, Vocabulary
from shardwise.tensors.dtypes import Array


class FirstStageDrafter:
    """The last stage samples, so this follows each request's text from the results that come back."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._states: dict[int, SamplingState] = {}
        self._grammars: Grammars | None = None

    def learn(self, order: SamplerOrder) -> None:
        if isinstance(order, Vocabulary):
            self._grammars = Grammars(order)
        elif isinstance(order, Tokenless):
            self._drafter.rule_out(order.ids)
        elif self._grammars:
            self._grammars.compile_ahead(order.text)

    def begin(self, step: Step) -> Step:
        """Gives it with its draft tokens."""
        for request_id in step.closed:
            del self._states[request_id]
        for request in step.opened:
            self._states[request.id] = SamplingState(request, range(0), self._grammars)
        self._drafter.begin(step)
        return self._drafter.filled(step, self._states)

    def end(self, step: Step, updates: Sequence[Update], features: Array | None) -> None:
        """Later steps may have begun, and have closed some of its requests."""
        for update in updates:
            for token in update.token_ids if update.id in self._states else ():
                self._states[update.id].accept(token)
        if features is not None:
            self._drafter.end(step, updates, features, self._states)
