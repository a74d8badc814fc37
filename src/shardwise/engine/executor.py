"""Running steps. Every rank does the same, and arrives at the same results."""

import pickle
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardwise.backends.interface import StepRunner
from shardwise.checkpoint.dtypes import Array
from shardwise.collectives.group import Group, gather
from shardwise.engine.grammar import Grammars
from shardwise.engine.messages import Cancel, Query, Request, Step, Update, Vocabulary
from shardwise.engine.sampler import Choice, Draw, Row, Sampler
from shardwise.engine.scheduler import Scheduler
from shardwise.errors import InvalidArgument, ShardwiseError

Inbox = queue.SimpleQueue[list[Request] | Cancel | Query | Vocabulary]

_REPORT_SECONDS = 0.2

_NOT_FINITE = (
    "The model gave no usable logits: they hold NaN or infinity, or every token is ruled out. "
    'In float16, try dtype="bfloat16" or "float32"; otherwise check the weights.'
)


class Output(NamedTuple):
    """A row of a step's logits."""

    draw: Draw
    position: int  # of the token that they predict

    @property
    def wants_tokens(self) -> bool:
        return self.draw.request.wants == "tokens"

    @property
    def known(self) -> int | None:
        prompt = self.draw.request.prompt
        return prompt[self.position] if self.position < len(prompt) else None

    @property
    def is_sampled(self) -> bool:
        return self.wants_tokens and self.known is None

    @property
    def logprobs(self) -> int | None:
        return self.draw.sampling.logprobs if self.known is None else self.draw.sampling.prompt_logprobs


class Executor(ABC):
    def __init__(
        self,
        group: Group,
        words: range,
        answer: Callable[[Any], object],
        forget: Callable[[int], object] = lambda request: None,
    ) -> None:
        self._group, self._words, self._forget, self._answer = group, words, forget, answer
        self._draws: dict[int, Draw] = {}
        self._grammars: Grammars | None = None
        self._reported = 0.0

    def lead(self, scheduler: Scheduler, inbox: Inbox, send: Callable[[object], None]) -> NoReturn:
        """Rank 0's loop. It never waits for the caller while there is work."""
        while True:
            while not scheduler.has_work or not inbox.empty():
                if inbox.empty():
                    send(scheduler.load(self._group.seconds))
                message = inbox.get()
                if isinstance(message, Cancel):
                    for request_id in message.ids:
                        scheduler.remove(request_id)
                elif isinstance(message, Query):
                    self._group.all_gather(pickle.dumps(message))
                    send([self._reply(message)])
                elif isinstance(message, Vocabulary):
                    self._group.all_gather(pickle.dumps(message))
                    self._grammars = Grammars(message)
                else:
                    scheduler.add(message)
            self._lead_from(self._publish(scheduler.schedule()), scheduler, inbox, send)

    def follow(self) -> NoReturn:
        while True:
            order = pickle.loads(self._group.all_gather(b"")[0])
            if isinstance(order, Query):
                self._reply(order)
            elif isinstance(order, Vocabulary):
                self._grammars = Grammars(order)
            else:
                self._follow(order)

    @abstractmethod
    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Callable[[object], None]) -> None:
        """Runs the step, and perhaps more, to their end."""

    @abstractmethod
    def _follow(self, step: Step) -> None: ...

    def _advance(self, scheduler: Scheduler, results: list[Update], send: Callable[[object], None]) -> None:
        if updates := scheduler.advance(results):
            send(updates)
        if time.monotonic() > self._reported + _REPORT_SECONDS:
            self._reported = time.monotonic()
            send(scheduler.load(self._group.seconds))

    def _publish(self, step: Step) -> Step:
        self._group.all_gather(pickle.dumps(step, pickle.HIGHEST_PROTOCOL))
        return step

    def _reply(self, query: Query) -> Update:
        return Update(query.id, answers=gather(self._group, self._answer(query.question)), finish_reason="stop")

    def _open(self, step: Step) -> list[Output]:
        for request_id in step.closed:
            del self._draws[request_id]
            self._forget(request_id)
        self._draws.update((request.id, Draw(request, self._words, self._grammars)) for request in step.opened)
        return [
            Output(self._draws[request_id], chunk.start + len(chunk.tokens) + 1 - left)
            for chunk, request_id in zip(step.chunks, step.ids, strict=True)
            for left in range(chunk.outputs, 0, -1)
        ]

    def _captures(self, step: Step) -> bool:
        return any(self._draws[request_id].request.wants == "states" for request_id in step.ids)

    def _updates(
        self, step: Step, choices: Iterable[tuple[Output, Choice]], arrays_of: Callable[[slice], list[Array]]
    ) -> list[Update]:
        """`arrays_of` gives some rows of any captured states, and then of this rank's logits."""
        updates, stop = {request_id: Update(request_id) for request_id in step.ids}, 0
        for chunk, request_id in zip(step.chunks, step.ids, strict=True):
            wants, start, stop = self._draws[request_id].request.wants, stop, stop + chunk.outputs
            if wants != "tokens":
                *states, logits = arrays_of(slice(start, stop))
                updates[request_id].arrays = [*states * (wants == "states"), np.hstack(gather(self._group, logits))]
        for output, choice in choices:
            _record(updates[output.draw.request.id], output, choice)
        return list(updates.values())


class HostExecutor(Executor):
    """Samples in NumPy, when a step has ended."""

    def __init__(
        self,
        run: StepRunner,
        group: Group,
        words: range,
        forget: Callable[[int], object] = lambda request: None,
        answer: Callable[[Any], object] = lambda question: None,
    ) -> None:
        super().__init__(group, words, answer, forget)
        self._run, self._sampler = run, Sampler(group, words)

    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Callable[[object], None]) -> None:
        self._advance(scheduler, self._execute(step), send)

    def _follow(self, step: Step) -> None:
        self._execute(step)

    def _execute(self, step: Step) -> list[Update]:
        outputs = self._open(step)
        logits, states = self._run(step.chunks, self._captures(step))
        scored = {row: each for row, each in enumerate(outputs) if each.wants_tokens}
        choices = self._sampler.choose([Row(logits[row], o.draw, o.known, o.logprobs) for row, o in scored.items()])
        chosen = zip(scored.values(), choices, strict=True)
        return self._updates(step, chosen, lambda rows: [each[rows] for each in (*states, logits)])


def _record(update: Update, output: Output, choice: Choice) -> None:
    if choice.token is None:
        fault = output.draw.constraint and output.draw.constraint.error
        update.error = InvalidArgument(f"The grammar cannot go on: {fault}") if fault else ShardwiseError(_NOT_FINITE)
        return
    if choice.logprobs is not None:
        (update.logprobs if output.is_sampled else update.prompt_logprobs).append(choice.logprobs)
    if output.is_sampled:
        output.draw.accept(choice.token)
        update.token_ids.append(choice.token)
