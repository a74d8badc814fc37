"""Drafting tokens with a smaller model or an EAGLE head. Every rank does the same.

A draft has caches of its own, under the model's block numbers, so all layers then share one block table.
What is stale in them costs draft tokens, and no answer.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk, Segment
from shardwise.engine.sampled_model import Output, SampledModel
from shardwise.engine.sampling.state import SamplingState
from shardwise.engine.speculative.checks import accepted_rows, checks_of
from shardwise.engine.speculative.draft_states import DraftStates
from shardwise.protocol.draft_tree import Draft, chain_length, depths_of, subtree
from shardwise.protocol.messages import Step, Update
from shardwise.tensors.dtypes import Array


@dataclass
class Growing:
    """One sequence's draft, while its levels are filled in."""

    state: SamplingState
    chunk: Chunk  # the model's, in this step
    draft: Draft
    forks: dict[int, SamplingState] = field(default_factory=dict)  # the draft's sampling state after each node
    features: dict[int, Array] = field(default_factory=dict)  # an EAGLE head's, after each node

    def children(self, parent: int) -> list[int]:
        return [index for index, node in enumerate(self.draft) if node.parent == parent]


class Drafter(ABC):
    uses_features = False

    def __init__(self, model: SampledModel, capacity: Capacity) -> None:
        self._model, self._capacity = model, capacity
        self._states: dict[int, SamplingState] = {}

    def rule_out(self, ids: Array) -> None:
        self._model.rule_out(ids)

    def begin(self, step: Step) -> None:
        for request in step.closed:
            self._states.pop(request, None)
        for request in (*step.closed, *step.admitted):
            self.restart(request)

    def filled(self, step: Step, states: Mapping[int, SamplingState]) -> Step:
        """With the tokens of its drafts. `states` are the model's, by request."""
        jobs = [Growing(states[c.request], c, step.drafts[c.request]) for c in step.chunks if c.request in step.drafts]
        if not jobs:
            return step
        return step._replace(drafts={job.chunk.request: each for job, each in zip(jobs, self.fill(jobs), strict=True)})

    def end(self, step: Step, updates: Sequence[Update], features: Array, states: Mapping[int, SamplingState]) -> None:
        """`features` has a row for each token that the filled step ran."""
        checks, first, seen = checks_of(step.drafts), 0, []
        for chunk, update in zip(step.chunks, updates, strict=True):
            check = checks.get(chunk.request)
            if chunk.request in states:  # even those that need no draft, since later ones reuse their blocks
                seen.append((states[chunk.request], chunk, features[first:][accepted_rows(chunk, check, update)]))
            first += len(chunk.tokens) + (len(check.draft) if check else 0)
        self.observe(seen)

    @abstractmethod
    def restart(self, request: int) -> None:
        """Its blocks are new."""

    def observe(self, steps: Iterable[tuple[SamplingState, Chunk, Array]]) -> None:  # noqa: B027
        """If it uses features: the model has run these chunks, with these for their accepted tokens."""

    def fill(self, jobs: Sequence[Growing]) -> list[Draft]:
        """The drafts with their tokens. Nodes that the draft could not fill have none."""
        work = [(job, chunk, [-1]) for job in jobs if (chunk := self._first_chunk(job))]
        for job, _, _ in work:
            job.forks[-1] = self._state_for(job.state)
        depth = 0
        while work:
            self._run_level(work)
            depth += 1
            work = [(job, *level) for job, _, _ in work if (level := self._level(job, depth))]
        return [job.draft for job in jobs]

    @abstractmethod
    def _first_chunk(self, job: Growing) -> Chunk | None:
        """That which brings the draft up to the sequence's last token."""

    def _state_for(self, state: SamplingState) -> SamplingState:
        if state.request.id not in self._states:
            self._states[state.request.id] = state.over(self._model.vocab_range)
        own = self._states[state.request.id]
        for token in state.tokens[own.position :]:
            own.accept(token)
        own.identity = object()
        return own

    def _level(self, job: Growing, depth: int) -> tuple[Chunk, list[int]] | None:
        """A chunk that ends with the nodes at this depth that have children, and those nodes."""
        depths, inner = depths_of(job.draft), {node.parent for node in job.draft}
        run = sorted(
            (i for i in inner - {-1} if job.draft[i].token is not None and depths[i] <= depth),
            key=lambda i: (depths[i], i),
        )
        if not (ends := [index for index in run if depths[index] == depth]):
            return None
        tree, start = subtree(job.draft, run), len(job.state.tokens) - self.uses_features
        if chain_length(tree) == len(tree):  # the others are in the cache
            start, run, tree = start + len(run) - 1, ends, ()
        for index in ends:
            job.forks[index] = job.forks[job.draft[index].parent].after(job.draft[index].token or 0)
        vectors = np.stack([job.features[job.draft[index].parent] for index in run]) if self.uses_features else None
        tokens, parents = [job.draft[index].token or 0 for index in run], tuple(node.parent for node in tree)
        chunk = _part(job.chunk, tokens, start, len(ends), vectors)
        return chunk._replace(parents=parents, segments=self._segments(job, run)), ends

    def _segments(self, job: Growing, nodes: Sequence[int]) -> tuple[Segment, ...]:
        return ()

    def _run_level(self, work: Sequence[tuple[Growing, Chunk, list[int]]]) -> None:
        ends = [(job, parent, job.children(parent)) for job, _, parents in work for parent in parents]
        outputs = [
            Output(job.forks[parent], job.forks[parent].position, (last := job.draft[children[-1]].choice) and last + 1)
            for job, parent, children in ends
        ]
        chunks = self._within_a_step([chunk for _, chunk, _ in work])
        computed = self._model.compute(chunks, outputs, shares=self.uses_features)
        stops = np.cumsum([len(chunk.tokens) for chunk in chunks])
        rows = [row for chunk, stop in zip(chunks, stops, strict=True) for row in range(stop - chunk.outputs, stop)]
        for (job, parent, children), choice, row in zip(ends, computed.choices, rows, strict=True):
            ranked = [] if choice is None or choice.token is None else list(choice.logprobs or [choice.token])
            job.draft = tuple(
                node._replace(token=ranked[node.choice]) if index in children and node.choice < len(ranked) else node
                for index, node in enumerate(job.draft)
            )
            if computed.shared is not None:
                job.features[parent] = computed.shared[row]

    def _within_a_step(self, chunks: list[Chunk]) -> list[Chunk]:
        """If they are too long for one, this runs all but their outputs ahead."""
        if sum(len(chunk.tokens) for chunk in chunks) <= self._capacity.step_tokens:
            return chunks
        self._run_unscored([_cut(chunk, 0, len(chunk.tokens) - 1) for chunk in chunks])
        return [_cut(chunk, len(chunk.tokens) - 1, len(chunk.tokens))._replace(outputs=1) for chunk in chunks]

    def _run_unscored(self, chunks: Iterable[Chunk]) -> None:
        steps, room = list[list[Chunk]](), 0
        for chunk in chunks:
            done = 0
            while done < len(chunk.tokens):
                if not room or len(steps[-1]) == self._capacity.step_outputs:
                    steps.append([])
                    room = self._capacity.step_tokens
                steps[-1].append(piece := _cut(chunk, done, done + room))
                done, room = done + len(piece.tokens), room - len(piece.tokens)
        for step in steps:
            self._model.compute(step, [], shares=self.uses_features)


class ModelDrafter(Drafter):
    """It reads a sequence only when it is asked to draft, so it costs nothing while it is not."""

    def __init__(self, model: SampledModel, capacity: Capacity) -> None:
        super().__init__(model, capacity)
        self._read: dict[int, tuple[int, list[int]]] = {}  # by request: how many tokens, and the draft after them
        self._prefixes: dict[int, int] = {}  # by block: a hash of the text up to its end
        self._recurrent = DraftStates(capacity.state_slots) if capacity.state_slots else None
        self._drafting: set[int] = set()

    def restart(self, request: int) -> None:
        self._read.pop(request, None)
        if self._recurrent:
            self._recurrent.release(request)

    def fill(self, jobs: Sequence[Growing]) -> list[Draft]:
        self._drafting = {job.state.request.id for job in jobs}
        drafts = super().fill(jobs)
        for job in jobs:
            is_chain = chain_length(job.draft) == len(job.draft)
            drafted = [node.token for node in job.draft[:-1] if node.token is not None and is_chain]
            self._read[job.state.request.id] = len(job.state.tokens), drafted
        return drafts

    def _segments(self, job: Growing, nodes: Sequence[int]) -> tuple[Segment, ...]:
        return self._recurrent.segments(job.state.request.id, job.draft, nodes) if self._recurrent else ()

    def _first_chunk(self, job: Growing) -> Chunk | None:
        request, tokens, blocks = job.state.request.id, job.state.tokens, job.chunk.tables[0]
        if self._recurrent and request not in self._recurrent:
            self._read.pop(request, None)
        known, drafted = self._read.get(request, (0, []))
        start = known
        while start - known < len(drafted) and start < len(tokens) - 1 and tokens[start] == drafted[start - known]:
            start += 1
        if self._recurrent:  # blocks that another request has left are of no use without its state
            segment = self._recurrent.begin(request, start - known, len(tokens) - start, job.draft, self._drafting)
            return segment and _part(job.chunk, tokens[start:], start, 1, None)._replace(segments=(segment,))
        size = self._capacity.block_tokens
        first = known // size
        prefix = self._prefixes.get(blocks[first - 1], 0) if first else 0
        for index in range(first, (len(tokens) - 1) // size):
            prefix = hash((prefix, *tokens[index * size : (index + 1) * size]))
            if start // size == index and self._prefixes.get(blocks[index]) == prefix:
                start = (index + 1) * size  # another request has left it there
            self._prefixes[blocks[index]] = prefix
        for block in blocks[(len(tokens) - 1) // size :]:
            self._prefixes.pop(block, None)
        start = min(start, len(tokens) - 1)
        return _part(job.chunk, tokens[start:], start, 1, None)


class EagleDrafter(Drafter):
    """Its position i has the model's features of token i, and token i + 1. It reads them a block or more at a time."""

    uses_features = True

    def __init__(self, model: SampledModel, capacity: Capacity) -> None:
        super().__init__(model, capacity)
        self._unread: dict[int, tuple[int, Array]] = {}  # by request: the first one's position, and features

    def restart(self, request: int) -> None:
        self._unread.pop(request, None)

    def observe(self, steps: Iterable[tuple[SamplingState, Chunk, Array]]) -> None:
        due = []
        for state, chunk, features in steps:
            start, earlier = self._unread.get(state.request.id, (chunk.start, features[:0]))
            # Tokens that were accepted off the first branch of a tree come a second time.
            features = np.concatenate([earlier[: max(0, chunk.start - start)], features[max(0, start - chunk.start) :]])
            count = min(len(features), len(state.tokens) - 1 - start) - 1  # the last is kept, to draft from
            if count >= BLOCK_TOKENS:
                due.append(_part(chunk, state.tokens[start + 1 : start + 1 + count], start, 0, features[:count]))
                start, features = start + count, features[count:]
            self._unread[state.request.id] = start, features
        self._run_unscored(due)

    def _first_chunk(self, job: Growing) -> Chunk | None:
        tokens, (start, features) = job.state.tokens, self._unread.get(job.state.request.id, (0, np.empty(0)))
        if not len(features) or start + len(features) != len(tokens) - 1:  # the model is computing its cache again
            return None
        self._unread[job.state.request.id] = len(tokens) - 1, features[:0]
        return _part(job.chunk, tokens[start + 1 :], start, 1, features)


def _part(of: Chunk, tokens: list[int], start: int, outputs: int, vectors: Array | None) -> Chunk:
    return Chunk(tokens, start, of.tables, outputs, of.length, of.request, vectors=vectors)


def _cut(chunk: Chunk, start: int, stop: int) -> Chunk:
    vectors = None if chunk.vectors is None else chunk.vectors[start:stop]
    piece = _part(chunk, chunk.tokens[start:stop], chunk.start + start, 0, vectors)
    if not chunk.segments:
        return piece
    [(_, source, target)] = chunk.segments
    return piece._replace(segments=(Segment(len(piece.tokens), target if start else source, target),))
