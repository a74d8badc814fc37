"""Continuous batching: which tokens of which requests the next step runs. Only rank 0 does this."""

import math
from collections import OrderedDict
from collections.abc import Iterable

from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk
from shardwise.engine.blocks import EMPTY_LONG_PREFIX, EMPTY_PREFIX, BlockPool, blocks_for
from shardwise.engine.messages import FinishReason, Load, Request, Step, Update


class _Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.prompt  # shared with the prompt's other samples until this one first runs
        scores_prompt = request.wants != "tokens" or request.sampling.prompt_logprobs is not None
        self.next_output = 0 if scores_prompt else len(self.tokens) - 1  # the first position that needs logits
        self.opened = False
        self.unsent = Update(request.id)
        self.blocks: list[int] = []
        self.cached = 0  # how many tokens the blocks hold
        self.prefix = EMPTY_PREFIX  # the serial number of the last full one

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


class Scheduler:
    """First come, first served. The caller admits no request that the whole cache could not hold."""

    def __init__(self, capacity: Capacity, short_length: int | None = None) -> None:
        self._capacity, self._short_length = capacity, short_length or math.inf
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
        if sequence and sequence.opened:
            self.pool.release(sequence.blocks)
            self._closed.append(request_id)
            self._may_admit = True

    def schedule(self) -> Step:
        step = Step([], [], [], self._closed)
        self._closed = []
        tokens, outputs = self._capacity.step_tokens, self._capacity.step_outputs
        running = list(self._running.values())[::-1]
        while tokens > 0 and outputs > 0:
            sequence = running.pop() if running else self._admit(step)
            if sequence is None or not self._make_room(sequence, running):
                break
            chunk = self._cut_chunk(sequence, tokens, outputs)
            step.chunks.append(chunk)
            step.ids.append(sequence.request.id)
            tokens, outputs = tokens - len(chunk.tokens), outputs - chunk.outputs
        self._may_admit = tokens <= 0
        return step

    def schedule_ahead(self, last: Step) -> Step | None:
        """One more token for the sequences of `last`, before its results. None if those would change the step."""
        rows = {request_id: row for row, request_id in enumerate(last.ids)}
        if any(chunk.outputs != 1 for chunk in last.chunks) or any(
            request_id not in rows or each.cached != len(each.tokens) or each.cached == self._short_length
            for request_id, each in self._running.items()
        ):
            return None
        going_on = [each for each in self._running.values() if each.generated + 1 < each.request.sampling.max_tokens]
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
        updates = []
        for result in results:
            sequence = self._running.get(result.id)
            if sequence is None:  # it stopped when this step was already queued
                continue
            sequence.tokens += result.token_ids
            self._sampled += len(result.token_ids)
            if result.token_ids and sequence.cached == len(sequence.tokens):  # it runs ahead, on this token
                self._remember(sequence, sequence.cached - 1)
            update = sequence.unsent
            update.extend(result)
            update.finish_reason = sequence.finish_reason()
            ended = update.finish_reason or update.error
            if ended:
                self.remove(result.id)
            elif result.token_ids and len(sequence.tokens) == self._short_length + 1:
                self._preempt(sequence)  # its cache was rotated as a short sequence's
            is_bulky = update.arrays or update.logprobs or update.prompt_logprobs  # these pile up in the caller
            if ended or is_bulky or (update.token_ids and (sequence.request.incremental or sequence.generated == 1)):
                updates.append(update)
                sequence.unsent = Update(result.id)
        return updates

    def _admit(self, step: Step) -> _Sequence | None:
        sequence = next(iter(self._waiting.values()), None)
        if sequence is None:
            return None
        root = EMPTY_LONG_PREFIX if len(sequence.tokens) > self._short_length else EMPTY_PREFIX
        reused = self.pool.find_prefix(sequence.tokens, sequence.next_output, root) if self._capacity.paged else []
        needed = blocks_for(len(sequence.tokens)) - len(reused)
        blocks = self.pool.take(needed, [prefix.block for prefix in reused])
        if blocks is None:
            return None
        sequence.blocks, sequence.cached = blocks, len(reused) * BLOCK_TOKENS
        sequence.prefix = reused[-1].serial if reused else root
        if not sequence.opened:
            sequence.opened, sequence.tokens = True, list(sequence.tokens)
            step.opened.append(sequence.request)
        self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
        return sequence

    def _make_room(self, sequence: _Sequence, younger: list[_Sequence]) -> bool:
        """Finds a block for the next token, by preempting the youngest requests and at last this one."""
        while blocks_for(len(sequence.tokens)) > len(sequence.blocks):
            if block := self.pool.take(1):
                sequence.blocks += block
            elif younger:
                self._preempt(younger.pop(0))
            else:
                self._preempt(sequence)
                return False
        return True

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
        wanted = max(0, end - sequence.next_output)
        chunk = Chunk(
            sequence.tokens[start:end], start, sequence.blocks, wanted, len(sequence.tokens), sequence.request.id
        )
        sequence.cached, sequence.next_output = end, max(end, sequence.next_output)
        self._remember(sequence, start)  # later chunks of this step may share them: a layer stores before it attends
        return chunk

    def _remember(self, sequence: _Sequence, start: int) -> None:
        """Offers the blocks for reuse that the tokens from `start` on have filled."""
        for index in range(start // BLOCK_TOKENS, sequence.cached // BLOCK_TOKENS):
            sequence.prefix = self.pool.remember(sequence.blocks[index], sequence.prefix, sequence.tokens, index)
