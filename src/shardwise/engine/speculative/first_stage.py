"""Drafting on the first of several stages, since draft tokens must pass through them all."""

from collections import deque
from collections.abc import Sequence

from shardwise.engine.sampling.state import SamplingStates
from shardwise.engine.speculative.drafters import Drafter
from shardwise.protocol.messages import Step, Update
from shardwise.tensors.dtypes import Array


class FirstStageDrafter:
    """The last stage samples, so this follows each request's text from the results that come back."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self.states = drafter, SamplingStates(range(0), [drafter.rule_out])
        self._in_flight: deque[Step] = deque()

    def begin(self, step: Step) -> Step:
        """Gives it with its draft tokens."""
        self.states.begin(step)
        self._drafter.begin(step)
        step = self._drafter.filled(step, self.states)
        # The scheduler goes on changing its tables.
        chunks = [each._replace(tables=list(map(list, each.tables))) for each in step.chunks]
        self._in_flight.append(step._replace(chunks=chunks))
        return step

    def end(self, updates: Sequence[Update], features: Array | None) -> None:
        """Of the oldest step. Later ones may have begun, and have closed some of its requests."""
        step = self._in_flight.popleft()
        for update in updates:
            for token in update.token_ids if update.id in self.states else ():
                self.states[update.id].accept(token)
        if features is not None:
            self._drafter.end(step, updates, features, self.states)
