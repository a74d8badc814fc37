"""Running steps. Every rank does the same, and arrives at the same results."""

import pickle
import queue
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from shardwise.backends.interface import StepRunner
from shardwise.collectives.group import Group, gather
from shardwise.engine.messages import Cancel, Query, Request, Step, Update
from shardwise.engine.sampler import Choice, Draw, Row, Sampler
from shardwise.engine.scheduler import Scheduler

_NOT_FINITE = (
    "The model gave no usable logits: they hold NaN or infinity, or every token is ruled out. "
    'In float16, try dtype="bfloat16" or "float32"; otherwise check the weights.'
)


class Executor:
    def __init__(
        self,
        run: StepRunner,
        group: Group,
        words: range,
        forget: Callable[[int], object] = lambda request: None,
        answer: Callable[[Any], object] = lambda question: None,
    ) -> None:
        self._run, self._group, self._words, self._forget, self._answer = run, group, words, forget, answer
        self._sampler = Sampler(group, words)
        self._draws: dict[int, Draw] = {}

    def lead(
        self,
        scheduler: Scheduler,
        inbox: "queue.SimpleQueue[list[Request] | Cancel | Query]",
        send: Callable[[object], None],
    ) -> NoReturn:
        """Rank 0's loop. It never waits for the caller while there is work."""
        while True:
            while not scheduler.has_work or not inbox.empty():
                message = inbox.get()
                if isinstance(message, Cancel):
                    for request_id in message.ids:
                        scheduler.remove(request_id)
                elif isinstance(message, Query):
                    self._group.all_gather(pickle.dumps(message))
                    send([self._reply(message)])
                else:
                    scheduler.add(message)
            step = scheduler.schedule()
            self._group.all_gather(pickle.dumps(step, pickle.HIGHEST_PROTOCOL))
            if updates := scheduler.advance(self.execute(step)):
                send(updates)

    def follow(self) -> NoReturn:
        while True:
            order = pickle.loads(self._group.all_gather(b"")[0])
            if isinstance(order, Query):
                self._reply(order)
            else:
                self.execute(order)

    def _reply(self, query: Query) -> Update:
        return Update(query.id, answers=gather(self._group, self._answer(query.question)), finish_reason="stop")

    def execute(self, step: Step) -> list[Update]:
        for request_id in step.closed:
            del self._draws[request_id]
            self._forget(request_id)
        self._draws.update((request.id, Draw(request, self._words)) for request in step.opened)
        draws = [self._draws[request_id] for request_id in step.ids]
        logits, states = self._run(step.chunks, any(draw.request.wants == "states" for draw in draws))
        updates = {request_id: Update(request_id) for request_id in step.ids}
        rows: list[Row] = []
        stop = 0
        for chunk, draw in zip(step.chunks, draws, strict=True):
            request, start, stop = draw.request, stop, stop + chunk.outputs
            if request.wants == "tokens":
                following = chunk.start + len(chunk.tokens) + 1
                known = [*request.prompt[following - chunk.outputs : following], None]
                rows += [Row(row, draw, token) for row, token in zip(logits[start:stop], known, strict=False)]
            else:
                own_states = [state[start:stop] for state in states if request.wants == "states"]
                updates[request.id].arrays = [*own_states, np.hstack(gather(self._group, logits[start:stop]))]
        for row, choice in zip(rows, self._sampler.choose(rows), strict=True):
            _record(updates[row.draw.request.id], row, choice)
        return list(updates.values())


def _record(update: Update, row: Row, choice: Choice) -> None:
    if choice.token is None:
        update.error = _NOT_FINITE
        return
    if choice.logprobs is not None:
        (update.logprobs if row.known is None else update.prompt_logprobs).append(choice.logprobs)
    if row.known is None:
        row.draw.accept(choice.token)
        update.token_ids.append(choice.token)
