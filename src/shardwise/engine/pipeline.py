"""A rank of one of several stages. Every order goes round them all, and each takes them in the order sent.

So a block that one step frees and the next takes is safe on every stage, though they are at different steps.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.collectives.ring import Ring
from shardwise.engine.executor import Executor, chunks_to_run
from shardwise.engine.loop import Inbox, Loop, Send, without_vectors
from shardwise.engine.scheduler import Scheduler
from shardwise.protocol.messages import Query, SamplerOrder, Step, Update
from shardwise.sharding.grid import Grid
from shardwise.tensors.dtypes import Array


class Handover(NamedTuple):
    step: Step
    captures: bool
    rows: Array | None = None  # [tokens, hidden], from the stage before
    states: tuple[Array, ...] = ()  # captured so far


class Stage(Loop):
    def __init__(
        self,
        work: ModelRunner | Executor,
        group: ProcessGroup,
        answer: Callable[[Any], object],
        ring: Ring | None,
        grid: Grid,
    ) -> None:
        """The last stage has an executor, which samples. Only a stage's first rank has the ring."""
        super().__init__(group, answer, has_followers=grid.tp > 1)
        self._work, self._ring, self._stages = work, ring, grid.pp
        # On the first stage:
        self._in_flight = 0
        self._returned: deque[list[Update]] = deque()  # results that came while a query went round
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

    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Send) -> None:
        assert self._ring
        self._capturing.update(each.id for each in step.opened if each.wants == "states")
        self._capturing.difference_update(step.closed)
        public = Handover(without_vectors(step), any(chunk.request in self._capturing for chunk in step.chunks))
        self._broadcast(public)
        self._ring.send(self._computed(public._replace(step=step))._replace(step=public.step))
        self._in_flight += 1
        # Results are taken at fixed points and never when they happen to come, so that a script repeats exactly.
        if self._in_flight == self._stages:
            self._advance(scheduler, self._earlier_results(), send)

    def _follow(self, order: Handover, /) -> Handover | list[Update]:
        if isinstance(self._work, Executor):
            return self._work.execute(order.step, order.rows, order.states)
        return self._computed(order)

    def _computed(self, order: Handover) -> Handover:
        assert not isinstance(self._work, Executor)
        result = self._work.run(chunks_to_run(order.step, order.step.drafts, order.rows), order.captures)
        assert isinstance(result, Logits)
        *states, rows = result.states
        return order._replace(rows=rows, states=(*order.states, *states))

    def _earlier_results(self) -> list[Update]:
        assert self._ring
        if not self._in_flight:
            return []
        self._in_flight -= 1
        results: list[Update] = self._returned.popleft() if self._returned else self._ring.receive()
        return results

    def _circulate(self, order: Query | SamplerOrder) -> Query | SamplerOrder:
        assert self._ring
        self._ring.send(super()._circulate(order))
        while not isinstance(back := self._ring.receive(), Query | SamplerOrder):
            self._returned.append(back)
        return back
