"""Running steps. Every rank does the same, and arrives at the same results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.backends.interface import Chunk
from shardwise.backends.model_runner import Logits
from shardwise.backends.sampling import Samples
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.loop import Inbox, Loop, Send, without_vectors
from shardwise.engine.sampled_model import Computed, Output, SampledModel
from shardwise.engine.sampling.sampler import Choice
from shardwise.engine.sampling.state import SamplingState, SamplingStates
from shardwise.engine.scheduler import Scheduler
from shardwise.engine.speculative.checks import Check, checks_of, chunks_to_run
from shardwise.engine.speculative.drafters import Drafter
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.protocol.draft_tree import Draft, chain_length
from shardwise.protocol.messages import SamplerOrder, Step, Update
from shardwise.tensors.dtypes import Array

_NOT_FINITE = (
    "The model gave no usable logits: they hold NaN or infinity, or every token is ruled out. "
    'In float16, try dtype="bfloat16" or "float32"; otherwise check the weights.'
)


class _Started(NamedTuple):
    step: Step
    outputs: list[Output]
    result: Logits | Samples
    is_awaited: bool  # it must be read before the next starts, and by all the ranks together


class Executor(Loop):
    """Where the device samples, a step is queued before the last is read."""

    def __init__(
        self,
        model: SampledModel,
        group: ProcessGroup,
        answer: Callable[[Any], object],
        drafter: Drafter | None = None,
        has_followers: bool = True,
    ) -> None:
        super().__init__(group, answer, has_followers)
        self._model, self._drafter = model, drafter
        self._unread: _Started | None = None  # a follower's last step
        self._states = SamplingStates(model.vocab_range, [each.rule_out for each in (model, drafter) if each])

    def learn(self, order: SamplerOrder) -> None:
        self._states.learn(order)

    def _lead_from(self, step: Step, scheduler: Scheduler, inbox: Inbox, send: Send) -> None:
        self._publish(step)
        if not self._may_overlap(step):
            return self._advance(scheduler, self.execute(step), send)
        started: _Started | None = self._start(step)
        while started:
            while not (self._order or started.is_awaited or inbox.empty()):
                self._take(inbox.get(), scheduler)
            ahead = None if self._order or started.is_awaited else scheduler.schedule_ahead(started.step)
            following = ahead and self._start(self._publish(ahead))
            self._advance(scheduler, self._finish(started), send)
            started = following

    def _follow(self, step: Step, /) -> None:
        if self._unread and not step.is_ahead:
            self._finish(self._unread)
            self._unread = None
        if not self._may_overlap(step):
            self.execute(step)
            return
        started = self._start(step)
        if self._unread:
            self._finish(self._unread)
        self._unread = None if started.is_awaited else started
        if started.is_awaited:
            self._finish(started)

    def _may_overlap(self, step: Step) -> bool:
        speculates = step.drafts or (self._drafter and self._drafter.uses_features)
        return self._model.runner.sampler is not None and not speculates

    def _start(self, step: Step) -> _Started:
        self._open(step)
        outputs = self._outputs(step.chunks)
        # With a changing bias, its next mask depends on this token.
        is_awaited = any(not o.is_sampled or o.logprobs is not None or o.state.has_changing_bias for o in outputs)
        wanted = self._wanted(step)
        result = self._model.start(step.chunks, outputs, "states" in wanted)
        return _Started(step, outputs, result, is_awaited or wanted != {"tokens"})

    def _finish(self, started: _Started) -> list[Update]:
        step, outputs, result, _ = started
        return self._updates(step.chunks, outputs, self._model.finish(result, outputs), {})

    def _publish(self, step: Step) -> Step:
        self._broadcast(without_vectors(step))
        return step

    def _open(self, step: Step) -> None:
        self._states.begin(step)
        for request_id in step.closed:
            self._model.runner.close_request(request_id)
        for request in step.opened:
            self._model.runner.open_request(request.id, request.prompt, request.inputs)
        if self._drafter:
            self._drafter.begin(step)

    def _outputs(self, chunks: Sequence[Chunk]) -> list[Output]:
        return [
            Output(self._states[chunk.request], chunk.start + len(chunk.tokens) + 1 - left)
            for chunk in chunks
            for left in range(chunk.outputs, 0, -1)
        ]

    def _wanted(self, step: Step) -> set[str]:
        return {self._states[chunk.request].request.wants for chunk in step.chunks}

    def execute(self, step: Step) -> list[Update]:
        """Runs a step to its end."""
        return self.run(step, shares=self._drafter is not None and self._drafter.uses_features)[0]

    def run(
        self, step: Step, shares: bool, rows: Array | None = None, earlier_states: Sequence[Array] = ()
    ) -> tuple[list[Update], Array | None]:
        """With the features, if the model `shares` any. The last of several stages is given what the others made."""
        self._open(step)
        step = self._drafter.filled(step, self._states) if self._drafter else step
        checks, outputs = checks_of(step.drafts), []
        for chunk in step.chunks:
            outputs += self._outputs([chunk])
            if check := checks.get(chunk.request):
                outputs += _outputs_for(self._states[chunk.request], check.draft)
        chunks = chunks_to_run(step.chunks, checks, rows)
        computed = self._model.compute(chunks, outputs, "states" in self._wanted(step), shares)
        updates = self._updates(chunks, outputs, computed, checks, earlier_states)
        if self._drafter and computed.shared is not None:
            self._drafter.end(step, updates, computed.shared, self._states)
        return updates, computed.shared

    def _updates(
        self,
        chunks: Sequence[Chunk],
        outputs: Sequence[Output],
        computed: Computed,
        checks: Mapping[int, Check],
        earlier_states: Sequence[Array] = (),
    ) -> list[Update]:
        updates, stop = [Update(chunk.request) for chunk in chunks], 0
        for chunk, update in zip(chunks, updates, strict=True):
            state, start, stop = self._states[chunk.request], stop, stop + chunk.outputs
            if state.request.wants != "tokens":
                if chunk.outputs:
                    *states, logits = computed.arrays_of(slice(start, stop))
                    states = [*(each[start:stop] for each in earlier_states), *states]
                    wanted = states if state.request.wants == "states" else []
                    update.arrays = [*wanted, np.hstack(gather(self._group, logits))]
                continue
            check = checks.get(chunk.request)
            first_drafted = stop - len(check.draft) if check else stop
            for row in range(start, first_drafted):
                _record(update, outputs[row], computed.choices[row])
            if check:
                _follow_draft(update, state, check, computed.choices[first_drafted:stop])
        if errors := self._model.runner.take_errors():
            for update in updates:
                update.error = errors.get(update.id, update.error)
        return updates


def _outputs_for(state: SamplingState, draft: Draft) -> list[Output]:
    """Each has the penalties and the grammar's state of its own path."""
    forks: list[SamplingState] = []
    for node in draft:
        forks.append((state if node.parent < 0 else forks[node.parent]).after(node.token or 0))
    return [Output(fork, fork.position) for fork in forks]


def _follow_draft(update: Update, state: SamplingState, check: Check, choices: Sequence[Choice | None]) -> None:
    """Where a draft token is the one that was sampled anyway, the sample after it is good too."""
    children, node = {(each.parent, each.token): index for index, each in enumerate(check.draft)}, -1
    while not update.error and (child := children.get((node, update.token_ids[-1]))) is not None:
        node = child
        update.path.append(check.planned[node])
        if update.token_ids[-1] in state.sampling.stop_ids:
            break
        _record(update, Output(state, state.position), choices[node])
    update.drafted, update.accepted = len(check.draft), len(update.path)
    update.in_cache = sum(check.planned.index(each) < chain_length(check.draft) for each in update.path)
    state.identity = object()


def _record(update: Update, output: Output, choice: Choice | None) -> None:
    if choice is None or choice.token is None:
        fault = output.state.constraint and output.state.constraint.error
        update.error = InvalidArgument(f"The grammar cannot go on: {fault}") if fault else ShardwiseError(_NOT_FINITE)
        return
    if choice.logprobs is not None:
        (update.logprobs if output.is_sampled else update.prompt_logprobs).append(choice.logprobs)
    if output.is_sampled:
        output.state.accept(choice.token)
        update.token_ids.append(choice.token)
