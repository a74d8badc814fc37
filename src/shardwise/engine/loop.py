"""A rank's life once it has loaded. A replica's first rank schedules, and the others do as it publishes."""

import pickle
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.scheduler import Scheduler
from shardwise.protocol.messages import Cancel, Pause, Query, SamplerOrder, Step, Submit, Update

Message = Submit | Pause | Cancel | Query | SamplerOrder
Inbox = queue.SimpleQueue[Message]
Send = Callable[[object], None]

_REPORT_SECONDS = 0.2


class Loop(ABC):
    def __init__(self, group: ProcessGroup, answer: Callable[[Any], object], has_followers: bool) -> None:
        self._group, self._answer = group, answer
        self._reported, self._has_followers = 0.0, has_followers
        self._order: Query | SamplerOrder | None = None  # taken from the inbox, to go round between two steps

    def lead(self, scheduler: Scheduler, inbox: Inbox, send: Send) -> NoReturn:
        """It never waits for the caller while there is work."""
        while True:
            while self._order or not scheduler.has_work or not inbox.empty():
                if order := self._order:
                    self._order = None
                    if isinstance(done := self._circulate(order), Query):
                        send([Update(done.id, answers=list(done.answers), finish_reason="stop")])
                    continue
                if inbox.empty():
                    send(scheduler.load(self._group.seconds))
                self._take(inbox.get(), scheduler)
            if (step := scheduler.schedule()).chunks:
                self._lead_from(step, scheduler, inbox, send)
            else:
                self._advance(scheduler, self._earlier_results(), send)

    def follow(self) -> NoReturn:
        while True:
            order = pickle.loads(self._group.broadcast(b""))
            (self._attend if isinstance(order, Query | SamplerOrder) else self._follow)(order)

    @abstractmethod
    def learn(self, order: SamplerOrder) -> None: ...

    @abstractmethod
    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Send) -> None:
        """Publishes the step and runs it, and perhaps more."""

    @abstractmethod
    def _follow(self, order: Any, /) -> object: ...

    def _take(self, message: Message, scheduler: Scheduler) -> None:
        if isinstance(message, Cancel):
            for request_id in message.ids:
                scheduler.remove(request_id, message.are_filled)
        elif isinstance(message, Query | SamplerOrder):
            self._order = message
        elif isinstance(message, Pause):
            scheduler.pause(message.call, message.is_paused)
        else:
            scheduler.add(message.requests, message.call)

    def _earlier_results(self) -> list[Update]:
        """Waits for those of the oldest step that is still running, if there is one."""
        return []

    def _circulate(self, order: Query | SamplerOrder) -> Query | SamplerOrder:
        """Through all the ranks."""
        self._broadcast(order)
        return self._attend(order)

    def _attend(self, order: Query | SamplerOrder) -> Query | SamplerOrder:
        if isinstance(order, SamplerOrder):
            self.learn(order)
            return order
        return replace(order, answers=(*order.answers, *gather(self._group, self._answer(order.question))))

    def _advance(self, scheduler: Scheduler, results: list[Update], send: Send) -> None:
        if updates := scheduler.advance(results):
            send(updates)
        if time.monotonic() > self._reported + _REPORT_SECONDS:
            self._reported = time.monotonic()
            send(scheduler.load(self._group.seconds))

    def _broadcast(self, order: object) -> None:
        self._group.broadcast(pickle.dumps(order, pickle.HIGHEST_PROTOCOL) if self._has_followers else b"")


def without_vectors(step: Step) -> Step:
    """Embeddings are partial sums, so only the first rank adds the given ones."""
    brings_vectors = any(each.embedded or each.images for each in step.opened)
    if not brings_vectors and all(each.vectors is None for each in step.chunks):
        return step
    opened = [replace(each, embedded=None, images=None) for each in step.opened]
    return step._replace(opened=opened, chunks=[each._replace(vectors=None) for each in step.chunks])
