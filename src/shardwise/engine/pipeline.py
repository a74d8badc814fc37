"""A rank of one of several stages. Every order goes round them all, and each takes them in the order sent.

So a block that one step frees and the next takes is safe on every stage, though they are at different steps.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.collectives.ring import Ring
from shardwise.engine.executor import Executor
from shardwise.engine.loop import Inbox, Loop, Send, without_vectors
from shardwise.engine.scheduler import Scheduler
from shardwise.engine.speculative.checks import checks_of, chunks_to_run
from shardwise.engine.speculative.drafters import Drafter
from shardwise.engine.speculative.first_stage import FirstStageDrafter
from shardwise.protocol.messages import Query, SamplerOrder, Step, Update
from shardwise.sharding.grid import Grid
from shardwise.tensors.dtypes import Array


class Handover(NamedTuple):
    step: Step
    captures: bool
    rows: Array | None = None  # [tokens, hidden], from the stage before
    states: tuple[Array, ...] = ()  # captured so far
    features: Array | None = None  # [tokens, hidden] for a draft head: the sum of what the stages so far have added


class Outcome(NamedTuple):
    """What the last stage sends to the first."""

    updates: list[Update]
    features: Array | None


class Stage(Loop):
    def __init__(
        self,
        work: ModelRunner | Executor,
        group: ProcessGroup,
        answer: Callable[[Any], object],
        ring: Ring | None,
        grid: Grid,
        drafter: Drafter | None,
        feature_width: int,
    ) -> None:
        """The last stage has an executor, which samples. Only a stage's first rank has the ring.

        If it adds to a draft head's features, its shared rows end with `feature_width` columns of them.
        """
        super().__init__(group, answer, has_followers=grid.tp > 1)
        self._work, self._ring, self._stages = work, ring, grid.pp
        self._feature_width = feature_width
        # On the first stage:
        self._drafter = FirstStageDrafter(drafter) if drafter else None
        self._in_flight = 0
        self._returned: deque[Outcome] = deque()  # results that came while a query went round
        self._capturing: set[int] = set()

    def pass_on(self) -> NoReturn:
        """The loop of a later stage's first rank."""
        assert self._ring
        while True:
            self._broadcast(order := self._ring.receive())
            self._ring.send(self._follow(order) if isinstance(order, Handover) else self._attend(order))

    def learn(self, order: SamplerOrder) -> None:
        if isinstance(self._work, Executor):
            self._work.learn(order)
        if self._drafter:
            self._drafter.states.learn(order)

    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Send) -> None:
        assert self._ring
        self._capturing.update(each.id for each in step.opened if each.wants == "states")
        self._capturing.difference_update(step.closed)
        public = Handover(without_vectors(step), any(chunk.request in self._capturing for chunk in step.chunks))
        self._broadcast(public)
        computed = self._computed(public._replace(step=step))
        self._ring.send(computed._replace(step=public.step._replace(drafts=computed.step.drafts)))
        self._in_flight += 1
        # Results are taken at fixed points and never when they happen to come, so that a script repeats exactly.
        if self._in_flight == self._stages:
            self._advance(scheduler, self._earlier_results(), send)

    def _follow(self, order: Handover | Outcome, /) -> Handover | Outcome:
        if isinstance(order, Outcome):
            assert self._drafter
            self._drafter.end(*order)
            return order
        if not isinstance(self._work, Executor):
            return self._computed(order)
        updates, features = self._work.run(order.step, bool(self._feature_width), order.rows, order.states)
        return Outcome(updates, _sum(order.features, features))

    def _computed(self, order: Handover) -> Handover:
        assert not isinstance(self._work, Executor)
        step, features = self._drafter.begin(order.step) if self._drafter else order.step, None
        result = self._work.run(chunks_to_run(step.chunks, checks_of(step.drafts), order.rows), order.captures)
        assert isinstance(result, Logits)
        *states, rows = result.states
        if width := self._feature_width:
            rows, features = rows[:, :-width], rows[:, -width:]
        return Handover(step, order.captures, rows, (*order.states, *states), _sum(order.features, features))

    def _earlier_results(self) -> list[Update]:
        assert self._ring
        if not self._in_flight:
            return []
        self._in_flight -= 1
        outcome: Outcome = self._returned.popleft() if self._returned else self._ring.receive()
        if self._drafter:
            self._broadcast(outcome)
            self._follow(outcome)
        return outcome.updates

    def _circulate(self, order: Query | SamplerOrder) -> Query | SamplerOrder:
        assert self._ring
        self._ring.send(super()._circulate(order))
        while not isinstance(back := self._ring.receive(), Query | SamplerOrder):
            self._returned.append(back)
        return back


def _sum(earlier: Array | None, own: Array | None) -> Array | None:
    if earlier is None or own is None:
        return own if earlier is None else earlier
    return earlier + own
