"""Continuous batching: which tokens of which requests the next step runs. Only rank 0 does this."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS, FREED, Capacity, Chunk
from shardwise.checkpoint.dtypes import Array
from shardwise.engine.blocks import EMPTY_LONG_PREFIX, EMPTY_PREFIX, BlockPool, Reach, blocks_for
from shardwise.engine.drafts import Draft, Speculation
from shardwise.engine.messages import Evicted, FinishReason, Load, Request, Step, Update
from shardwise.engine.speculation import Room, Speculator


class _Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.prompt  # shared with the prompt's other samples until this one first runs
        scores_prompt = request.wants in ("logits", "states") or request.sampling.prompt_logprobs is not None
        self.next_output = 0 if scores_prompt else len(self.tokens) - 1  # the first position that needs logits
        self.opened = False
        self.unsent = Update(request.id)
        self.blocks: list[int] = []
        self.cached = 0  # how many tokens the blocks hold
        self.prefix = EMPTY_PREFIX  # the serial number of the last full one
        self.copied: int | None = None  # the block that has the start of its first chunk's
        self.awaits_guesses = False  # in this step; the draft may still fail to give any

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def finish_reason(self) -> FinishReason | None:
        sampling, generated = self.request.sampling, self.generated
        if self.request.wants != "tokens":
            return "length" if self.cached == len(self.tokens) else None
        if generated and self.tokens[-1] in sampling.stop_ids:
            return "stop"
        return "length" if generated == sampling.max_tokens else None

    def vectors(self, start: int, end: int) -> Array | None:
        embedded = self.request.embedded
        if embedded is None or embedded.vectors is None or start >= embedded.count:
            return None
        return np.pad(embedded.vectors[start:end], ((0, max(0, end - embedded.count)), (0, 0)))


class Scheduler:
    """First come, first served. The caller admits no request that the whole cache could not hold."""

    def __init__(
        self,
        capacity: Capacity,
        short_length: int | None = None,
        speculation: Speculation | None = None,
        reach: Reach | None = None,
    ) -> None:
        self._capacity, self._short_length, self._reach = capacity, short_length or math.inf, reach
        self._speculator = Speculator(speculation) if speculation else None
        self._refused: list[Update] = []
        self.pool = BlockPool(capacity.cache_blocks)
        self._waiting: OrderedDict[int, _Sequence] = OrderedDict()
        self._running: dict[int, _Sequence] = {}  # oldest first
        self._closed: list[int] = []
        self._sampled = 0
        self._may_admit = False  # whether a waiting request could fit that did not at the last try

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def load(self, collective_seconds: float) -> Load:
        used = 1 - self.pool.free / self._capacity.cache_blocks
        return Load(len(self._running), len(self._waiting), used, self._sampled, collective_seconds)

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting.update((request.id, _Sequence(request)) for request in requests)

    def remove(self, request_id: int) -> None:
        sequence = self._running.pop(request_id, None) or self._waiting.pop(request_id, None)
        if self._speculator:
            self._speculator.forget(request_id)
        if sequence and sequence.opened:
            self.pool.release(sequence.blocks)
            self._closed.append(request_id)
            self._may_admit = True

    def schedule(self) -> Step:
        """It has no chunks if the only request was refused, which `advance` then reports."""
        step, admitted = Step([], [], [], []), []
        tokens, outputs = self._capacity.step_tokens, self._capacity.step_outputs
        running = list(self._running.values())[::-1]
        while tokens > 0 and outputs > 0:
            if not (sequence := running.pop() if running else None) and (sequence := self._admit(step)):
                admitted.append(sequence.request.id)
            if sequence is None or not self._make_room(sequence, running):
                break
            chunk = self._cut_chunk(sequence, tokens, outputs)
            step.chunks.append(chunk)
            step.ids.append(sequence.request.id)
            tokens, outputs = tokens - len(chunk.tokens), outputs - chunk.outputs
        self._may_admit = tokens <= 0
        if not step.chunks:
            return step
        closed, self._closed = self._closed, []
        return step._replace(closed=closed, admitted=admitted, drafts=self._plan_drafts(step, min(tokens, outputs)))

    def schedule_ahead(self, last: Step) -> Step | None:
        """One more token for the sequences of `last`, before its results. None if those would change the step."""
        rows = {request_id: row for row, request_id in enumerate(last.ids)}
        if self._speculator and not self._speculator.can_sit_out(len(rows)):
            return None
        if any(chunk.outputs != 1 for chunk in last.chunks) or any(
            request_id not in rows or each.cached != len(each.tokens) or each.cached == self._short_length
            for request_id, each in self._running.items()
        ):
            return None
        going_on = [each for each in self._running.values() if each.generated + 1 < each.request.sampling.max_tokens]
        for each in going_on:
            self._free_behind(each)
        growing = [each for each in going_on if each.cached == len(each.blocks) * BLOCK_TOKENS]
        makes_room = self._may_admit or len(going_on) < len(self._running)
        if not going_on or (self._waiting and makes_room) or (blocks := self.pool.take(len(growing))) is None:
            return None
        for sequence, block in zip(growing, blocks, strict=True):
            sequence.blocks.append(block)
        step = Step([], [each.request.id for each in going_on], [], [], is_ahead=True)
        for each, request_id in zip(going_on, step.ids, strict=True):
            step.chunks.append(Chunk([-1 - rows[request_id]], each.cached, each.blocks, 1, each.cached + 1, request_id))
            each.cached = each.next_output = each.cached + 1
        return step

    def advance(self, results: Iterable[Update]) -> list[Update]:
        """Takes a step's results, and returns what the caller should hear now."""
        updates, self._refused = self._refused, []
        for result in results:
            sequence = self._running.get(result.id)
            if sequence is None:  # it stopped when this step was already queued
                continue
            sequence.tokens += result.token_ids
            self._sampled += len(result.token_ids)
            if result.token_ids and sequence.cached == len(sequence.tokens):  # it runs ahead, on this token
                self._remember(sequence, sequence.cached - 1)
            if self._speculator and sequence.awaits_guesses:
                sequence.awaits_guesses = False
                self._speculator.learn(result.id, result.path)
            if result.drafted:
                start = sequence.cached
                sequence.cached, sequence.next_output = start + result.in_cache, len(sequence.tokens) - 1
                sequence.cached = min(sequence.cached, sequence.next_output)  # a stop token is not computed
                self._remember(sequence, start)
            update = sequence.unsent
            update.extend(result)
            update.finish_reason = sequence.finish_reason()
            ended = update.finish_reason or update.error
            if ended:
                self._keep_for_continuing(sequence)
                self.remove(result.id)
            elif result.token_ids and len(sequence.tokens) == self._short_length + 1:
                self._preempt(sequence)  # its cache was rotated as a short sequence's
            is_bulky = update.arrays or update.logprobs or update.prompt_logprobs  # these pile up in the caller
            if ended or is_bulky or (update.token_ids and (sequence.request.incremental or sequence.generated == 1)):
                updates += _token_by_token(update) if sequence.request.incremental else [update]
                sequence.unsent = Update(result.id)
        return updates

    def _admit(self, step: Step) -> _Sequence | None:
        sequence = next(iter(self._waiting.values()), None)
        if sequence is None:
            return None
        tokens, embedded = sequence.tokens, sequence.request.embedded
        root = EMPTY_LONG_PREFIX if len(tokens) > self._short_length else EMPTY_PREFIX
        root -= 2 * embedded.digest if embedded else 0
        reused = self.pool.find_prefix(tokens, sequence.next_output, root) if self._capacity.paged else []
        prefix, cached = reused[-1].serial if reused else root, len(reused) * BLOCK_TOKENS
        copied, length = self.pool.find_partial(
            prefix, tokens[cached : min(sequence.next_output, cached + BLOCK_TOKENS)]
        )
        if embedded and embedded.vectors is None and cached + length < embedded.count:
            self._refused.append(
                Update(sequence.request.id, error=Evicted("The prompt's vectors have left the cache."))
            )
            self.remove(sequence.request.id)
            return None
        behind = self._reach.behind(cached + length) if self._reach else range(0)
        shared = [FREED if index in behind else each.block for index, each in enumerate(reused)]
        needed = blocks_for(len(tokens)) - len(reused)
        if self._reach:  # it takes the others as it frees these
            needed = min(needed, max(1, self._reach.least_blocks - len(shared) + shared.count(FREED)))
        if (blocks := self.pool.take(needed, shared)) is None:
            return None
        sequence.blocks, sequence.cached, sequence.prefix, sequence.copied = blocks, cached + length, prefix, copied
        if not sequence.opened:
            sequence.opened, sequence.tokens = True, list(tokens)
            step.opened.append(sequence.request)
        self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
        return sequence

    def _make_room(self, sequence: _Sequence, younger: list[_Sequence]) -> bool:
        """Finds a block for the next token, by preempting the youngest requests and at last this one."""
        self._free_behind(sequence)
        while sequence.cached == len(sequence.blocks) * BLOCK_TOKENS:
            if block := self.pool.take(1):
                sequence.blocks += block
            elif younger:
                self._preempt(younger.pop(0))
            else:
                self._preempt(sequence)
                return False
        return True

    def _room_up_to(self, sequence: _Sequence, end: int) -> int:
        """Takes blocks that are free, and returns how far they go."""
        if count := min(self.pool.free, max(0, blocks_for(end) - len(sequence.blocks))):
            sequence.blocks += self.pool.take(count) or []
        return min(end, len(sequence.blocks) * BLOCK_TOKENS)

    def _free_behind(self, sequence: _Sequence) -> None:
        # A step that runs ahead has yet to offer the block of its token for reuse.
        for index in reversed(
            self._reach.behind(min(sequence.cached, len(sequence.tokens) - 1)) if self._reach else ()
        ):
            if sequence.blocks[index] == FREED:
                break
            self.pool.release([sequence.blocks[index]])
            sequence.blocks[index] = FREED

    def _plan_drafts(self, step: Step, most: int) -> dict[int, Draft]:
        if self._speculator is None:
            return {}
        rooms = {}
        for sequence in (self._running[each] for each in step.ids):
            length = len(sequence.tokens)
            if sequence.generated and sequence.cached == length:
                depth = sequence.request.sampling.max_tokens - sequence.generated - 1
                is_short = length <= self._short_length  # and no guess may be the token that makes it long
                rooms[sequence.request.id] = Room(
                    sequence.tokens, int(min(depth, self._short_length - length)) if is_short else depth
                )
        step_tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        drafts = self._speculator.plan(rooms, step_tokens, most)
        for request_id, draft in drafts.items():
            sequence = self._running[request_id]
            end = min(sequence.cached + len(draft), self._capacity.context or sequence.cached + len(draft))
            drafts[request_id] = draft[: self._room_up_to(sequence, end) - sequence.cached]
            self._speculator.cut(request_id, len(drafts[request_id]))
            sequence.awaits_guesses = bool(drafts[request_id])
        return {request_id: draft for request_id, draft in drafts.items() if draft}

    def _keep_for_continuing(self, sequence: _Sequence) -> None:
        index, filled = divmod(sequence.cached, BLOCK_TOKENS)
        if sequence.request.is_continued and filled and self._capacity.paged:
            self.pool.remember_partial(
                sequence.blocks[index], sequence.prefix, sequence.tokens[: sequence.cached], index
            )

    def _preempt(self, sequence: _Sequence) -> None:
        """It will compute again whatever part of its cache has been reused by then."""
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        self._waiting[sequence.request.id] = self._running.pop(sequence.request.id)
        self._waiting.move_to_end(sequence.request.id, last=False)

    def _cut_chunk(self, sequence: _Sequence, tokens: int, outputs: int) -> Chunk:
        start = sequence.cached
        end = min(len(sequence.tokens), start + tokens, sequence.next_output + outputs)
        if not self._capacity.paged:
            end = len(sequence.tokens)
        end = self._room_up_to(sequence, end)
        wanted, vectors = max(0, end - sequence.next_output), sequence.vectors(start, end)
        chunk = Chunk(
            sequence.tokens[start:end], start, sequence.blocks, wanted, len(sequence.tokens), sequence.request.id
        )
        if vectors is not None or sequence.copied is not None:
            chunk, sequence.copied = chunk._replace(vectors=vectors, copied=sequence.copied), None
        sequence.cached, sequence.next_output = end, max(end, sequence.next_output)
        self._remember(sequence, start)  # later chunks of this step may share them: a layer stores before it attends
        return chunk

    def _remember(self, sequence: _Sequence, start: int) -> None:
        """Offers the blocks for reuse that the tokens from `start` on have filled."""
        for index in range(start // BLOCK_TOKENS, sequence.cached // BLOCK_TOKENS):
            sequence.prefix = self.pool.remember(sequence.blocks[index], sequence.prefix, sequence.tokens, index)


def _token_by_token(update: Update) -> Iterator[Update]:
    """So that the caller can drop exactly the tokens that follow a stop string."""
    error_follows = bool(update.error and update.drafted)  # the tokens are good, and the caller reads none beside it
    earlier = max(0, len(update.token_ids) - (not error_follows))
    for index, token in enumerate(update.token_ids[:earlier]):
        is_accepted = int(index < update.accepted)
        yield Update(update.id, [token], update.logprobs[index : index + 1], drafted=is_accepted, accepted=is_accepted)
    counted = min(earlier, update.accepted)
    yield replace(
        update,
        token_ids=update.token_ids[earlier:],
        logprobs=update.logprobs[earlier:],
        drafted=update.drafted - counted,
        accepted=update.accepted - counted,
    )
