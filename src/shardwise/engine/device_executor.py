"""Running steps on a device that samples by itself, so that the next is queued before the last is read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardwise.backends.interface import Chunk
from shardwise.backends.sampling import Queued, SampledSteps
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.engine.executor import Executor
from shardwise.engine.loop import Inbox, Send
from shardwise.engine.model_runner import Computed, Output, places_in
from shardwise.engine.sampling.device_inputs import Picker, logprobs_of
from shardwise.engine.sampling.sampler import Choice
from shardwise.engine.scheduler import Scheduler
from shardwise.protocol.messages import Logprobs, Step, Update
from shardwise.tensors.dtypes import Array


class DeviceRunner:
    def __init__(self, steps: SampledSteps, group: ProcessGroup, words: range) -> None:
        self._steps, self._group, self.words = steps, group, words
        self._picker = Picker(steps.sampler)

    def compute(
        self, chunks: Sequence[Chunk], outputs: Sequence[Output], captures: bool = False, shares: bool = False
    ) -> Computed:
        return self.finish(self.start(chunks, outputs, captures), outputs, shares)

    def rule_out(self, ids: Array) -> None:
        self._steps.sampler.rule_out(places_in(self.words, ids))

    def start(self, chunks: Sequence[Chunk], outputs: Sequence[Output], captures: bool = False) -> Queued:
        picks = self._picker.picks([(each.draw, each.position) if each.is_sampled else None for each in outputs])
        return self._steps.start(chunks, picks, captures)

    def finish(self, queued: Queued, outputs: Sequence[Output], shares: bool = False) -> Computed:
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
            found = logprobs_of(queued, rows, chosen, counts, self.words, self._group)
            logprobs = dict(zip(rows, found, strict=True))
        return Computed(
            [Choice(token, logprobs.get(row)) for row, token in enumerate(tokens)],
            lambda rows: queued.arrays(rows, shares),
            queued.shared() if shares else None,
        )


class _Started(NamedTuple):
    step: Step
    outputs: list[Output]
    queued: Queued
    is_awaited: bool  # it must be read before the next starts, and by all the ranks together


class DeviceExecutor(Executor):
    def __init__(self, steps: SampledSteps, group: ProcessGroup, words: range, answer: Callable[[Any], object]) -> None:
        self._device = DeviceRunner(steps, group, words)
        super().__init__(self._device, group, answer)
        self._unread: _Started | None = None  # a follower's last step

    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Send) -> None:
        self._publish(step)
        if self._speculates(step):
            return self._advance(scheduler, self.execute(step), send)
        started: _Started | None = self._start(step)
        while started:
            ahead = scheduler.schedule_ahead(started.step) if inbox.empty() and not started.is_awaited else None
            following = ahead and self._start(self._publish(ahead))
            self._advance(scheduler, self._finish(started), send)
            started = following

    def _follow(self, step: Step, /) -> None:
        if self._unread and not step.is_ahead:
            self._finish(self._unread)
            self._unread = None
        if self._speculates(step):
            self.execute(step)
            return
        started = self._start(step)
        if self._unread:
            self._finish(self._unread)
        self._unread = None if started.is_awaited else started
        if started.is_awaited:
            self._finish(started)

    def _speculates(self, step: Step) -> bool:
        return bool(step.drafts or (self.drafter and self.drafter.uses_features))

    def _start(self, step: Step) -> _Started:
        self._open(step)
        outputs = [each for chunk in step.chunks for each in self._outputs(chunk)]
        is_awaited = any(not each.is_sampled or each.logprobs is not None for each in outputs)
        is_awaited |= any(self._draws[chunk.request].request.wants != "tokens" for chunk in step.chunks)
        is_awaited |= any(each.draw.has_changing_bias for each in outputs)  # its next mask depends on this token
        return _Started(step, outputs, self._device.start(step.chunks, outputs, self._captures(step)), is_awaited)

    def _finish(self, started: _Started) -> list[Update]:
        step, outputs, queued, _ = started
        return self._updates(step.chunks, outputs, self._device.finish(queued, outputs), {})
