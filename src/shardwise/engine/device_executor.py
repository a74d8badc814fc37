"""Running steps on a device that samples by itself, so that the next is queued before the last is read."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.backends.cuda.steps import Queued, Steps
from shardwise.collectives.group import Group
from shardwise.engine.device_sampling import Picker, logprobs_of
from shardwise.engine.executor import Executor, Inbox, Output
from shardwise.engine.messages import Logprobs, Step, Update
from shardwise.engine.sampler import Choice
from shardwise.engine.scheduler import Scheduler


class _Started(NamedTuple):
    step: Step
    outputs: list[Output]
    queued: Queued
    is_awaited: bool  # it must be read before the next starts, and by all the ranks together


class DeviceExecutor(Executor):
    def __init__(self, steps: Steps, group: Group, words: range, answer: Callable[[Any], object]) -> None:
        super().__init__(group, words, answer)
        self._steps, self._picker = steps, Picker(steps.card, steps.sampler.history)
        self._unread: _Started | None = None  # a follower's last step

    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Callable[[object], None]) -> None:
        started: _Started | None = self._start(step)
        while started:
            ahead = scheduler.schedule_ahead(started.step) if inbox.empty() and not started.is_awaited else None
            following = ahead and self._start(self._publish(ahead))
            self._advance(scheduler, self._finish(started), send)
            started = following

    def _follow(self, step: Step) -> None:
        if self._unread and not step.is_ahead:
            self._finish(self._unread)
        started = self._start(step)
        if self._unread and step.is_ahead:
            self._finish(self._unread)
        self._unread = None if started.is_awaited else started
        if started.is_awaited:
            self._finish(started)

    def _start(self, step: Step) -> _Started:
        outputs = self._open(step)
        picks = self._picker.picks([(each.draw, each.position) if each.is_sampled else None for each in outputs])
        is_awaited = any(not each.is_sampled or each.logprobs is not None for each in outputs)
        is_awaited |= any(self._draws[each].request.wants != "tokens" for each in step.ids)
        is_awaited |= any(each.draw.constraint for each in outputs)  # its next mask depends on this token
        return _Started(step, outputs, self._steps.start(step.chunks, picks, self._captures(step)), is_awaited)

    def _finish(self, started: _Started) -> list[Update]:
        step, outputs, queued, _ = started
        tokens = [
            None if token < 0 else token if each.known is None else each.known
            for each, token in zip(outputs, queued.tokens(), strict=True)
        ]
        scored = [
            (row, token, each.logprobs)
            for row, (each, token) in enumerate(zip(outputs, tokens, strict=True))
            if token is not None and each.logprobs is not None
        ]
        logprobs: dict[int, Logprobs] = {}
        if scored:
            rows, chosen, counts = zip(*scored, strict=True)
            found = logprobs_of(queued.logits[list(rows)], chosen, counts, self._words, self._group)
            logprobs = dict(zip(rows, found, strict=True))
        choices = [Choice(token, logprobs.get(row)) for row, token in enumerate(tokens)]
        return self._updates(
            step,
            [(each, choice) for each, choice in zip(outputs, choices, strict=True) if each.wants_tokens],
            lambda rows: [each[rows].float().cpu().numpy() for each in (*queued.states, queued.logits)],
        )
