"""Continuous batching: which tokens of which requests the next step runs. A replica's first rank does this."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from shardwise.backends.cache_spec import Reach, blocks_for
from shardwise.backends.interface import FREED, Capacity, Chunk
from shardwise.backends.platform import CPU_QUOTA, Quota
from shardwise.engine.fairness import RequestGroup, next_to_admit, set_quotas, victim_for
from shardwise.engine.kv_cache.block_pool import EMPTY_LONG_PREFIX, EMPTY_PREFIX, BlockPool
from shardwise.engine.sequence import Sequence
from shardwise.engine.speculative.speculator import Room, Speculator
from shardwise.protocol.draft_tree import Draft, SpeculativeConfig
from shardwise.protocol.messages import Evicted, Load, Request, Step, Update


class Scheduler:
    """Fair between calls, and first come, first served within one.

    The caller admits no request that the whole cache could not hold.
    """

    def __init__(
        self,
        capacity: Capacity,
        short_length: int | None = None,
        speculation: SpeculativeConfig | None = None,
        reach: Reach | None = None,
        stages: int = 1,
        least_quota: Quota = CPU_QUOTA,
    ) -> None:
        """That many steps may be scheduled before the first one's results come."""
        self._size, self._stages = capacity.block_tokens, stages
        self._capacity, self._short_length, self._reach = capacity, short_length or math.inf, reach
        self._speculator = Speculator(speculation) if speculation else None
        self._unscheduled: list[Update] = []  # for requests that needed no step
        self.pool = BlockPool(capacity.cache_blocks, self._size)
        self._least_quota, self._steps = least_quota, 0
        self._shares: dict[int, RequestGroup] = {}  # by call, oldest first
        self._shortage: tuple[RequestGroup, int] | None = (
            None  # blocks that another call must free before the next step
        )
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}  # oldest first
        self._holding: dict[int, Sequence] = {}  # whose blocks the caller reads or fills
        self._closed: list[int] = []
        self._sampled = 0
        self._awaits_caller = False  # nothing can run until it gives back the blocks that it holds
        self._may_admit = False  # whether a waiting request could fit that did not at the last try

    @property
    def has_work(self) -> bool:
        return bool(self._unscheduled) or any(
            any(each.unanswered for each in share.running.values())
            if share.is_paused
            else share.running or not self._awaits_caller
            for share in self._shares.values()
        )

    def load(self, collective_seconds: float) -> Load:
        used = 1 - self.pool.free / self._capacity.cache_blocks
        return Load(len(self._running), len(self._waiting), used, self._sampled, collective_seconds)

    def add(self, requests: Iterable[Request], call: int | None = None) -> None:
        """By default they are a call of their own."""
        for request in requests:
            call = request.id if call is None else call
            if call not in self._shares:
                self._shares[call] = RequestGroup(self._capacity.step_tokens)
            self._waiting[request.id] = self._shares[call].waiting[request.id] = Sequence(request, call)

    def pause(self, call: int, is_paused: bool) -> None:
        """Its sequences keep their blocks until others need them."""
        if call in self._shares:
            self._shares[call].is_paused, self._awaits_caller = is_paused, False

    def remove(self, request_id: int, is_filled: bool = False) -> None:
        if (sequence := self._holding.pop(request_id, None) or self._take_out(request_id)) is None:
            return
        self._awaits_caller = False
        if self._speculator:
            self._speculator.forget(request_id)
        if is_filled:
            sequence.cached = len(sequence.tokens) - 1  # the last is computed again, for its logits
            self._remember(sequence, 0)
            self._keep_partial(sequence)
        self.pool.release(sequence.blocks)
        if sequence.opened:
            self._closed.append(request_id)
        self._may_admit |= sequence.opened or bool(sequence.blocks)

    def schedule(self) -> Step:
        """It has no chunks if nothing can run before some results come, or before `advance` has reported."""
        step, admitted = Step([], [], []), []
        tokens, outputs = self._capacity.step_tokens, self._capacity.step_outputs
        self._steps += 1
        self._end_shortage()
        active = [each for each in self._running.values() if not self._shares[each.call].is_paused]
        shares = self._competing_shares(active)
        set_quotas(shares, self._capacity, self._least_quota)
        resting = {each for share in shares if len(share.running) > share.sequences for each in share.resting()}
        # Each of the steps in flight gets an equal part of the sequences.
        running = [each for each in active if not each.awaits_token and each not in resting]
        running = running[: -(-len(active) // self._stages)][::-1]
        most, has_blocks = -(-(len(active) + len(self._waiting)) // self._stages), True
        while tokens > 0 and outputs > 0 and len(step.chunks) < most:
            if running:
                sequence = running.pop()
            elif has_blocks and (new := self._admit(step, next_to_admit(shares))):
                admitted.append((sequence := new).request.id)
            else:
                break
            share, is_prompt = self._shares[sequence.call], len(sequence.tokens) - sequence.cached > 1
            if sequence.request.id not in self._running or (is_prompt and share.prompt_tokens <= 0):
                continue
            if not self._make_room(sequence):
                has_blocks = False
                continue
            chunk = self._cut_chunk(sequence, min(tokens, share.prompt_tokens) if is_prompt else 1, outputs)
            step.chunks.append(chunk)
            tokens, outputs = tokens - len(chunk.tokens), outputs - chunk.outputs
            share.charge(len(chunk.tokens) * is_prompt)
        self._may_admit = tokens <= 0 or any(share.prompt_tokens <= 0 for share in shares)
        self._awaits_caller = bool(self._holding) and not (self._running or self._unscheduled)
        if not step.chunks:
            return step
        closed, self._closed = self._closed, []
        return step._replace(closed=closed, admitted=admitted, drafts=self._plan_drafts(step, min(tokens, outputs)))

    def schedule_ahead(self, last: Step) -> Step | None:
        """One more token for the sequences of `last`, before its results. None if those would change the step."""
        rows = {chunk.request: row for row, chunk in enumerate(last.chunks)}
        if self._speculator and not self._speculator.can_sit_out(len(rows)):
            return None
        active = [each for each in self._running.values() if not self._shares[each.call].is_paused]
        if self._shortage or any(chunk.outputs != 1 for chunk in last.chunks):
            return None
        if any(
            each.request.id not in rows or each.cached != len(each.tokens) or each.cached == self._short_length
            for each in active
        ):
            return None
        going_on = [each for each in active if each.generated + 1 < each.request.sampling.max_tokens]
        for each in going_on:
            self._free_behind(each)
        growing = [each for each in going_on if each.cached == len(each.blocks) * self._size]
        makes_room = self._may_admit or len(going_on) < len(active)
        admits = makes_room and any(share.waiting and not share.is_paused for share in self._shares.values())
        if not going_on or admits or (blocks := self.pool.take(len(growing))) is None:
            return None
        for sequence, block in zip(growing, blocks, strict=True):
            sequence.blocks.append(block)
        step = Step([], [], [], is_ahead=True)
        for each in going_on:
            request_id = each.request.id
            step.chunks.append(Chunk([-1 - rows[request_id]], each.cached, each.blocks, 1, each.cached + 1, request_id))
            each.cached = each.next_output = each.cached + 1
            each.unanswered += 1
        return step

    def advance(self, results: Iterable[Update]) -> list[Update]:
        """Takes a step's results, and returns what the caller should hear now."""
        updates, self._unscheduled = self._unscheduled, []
        for result in results:
            sequence = self._running.get(result.id)
            if sequence is None:  # it stopped when this step was already queued
                continue
            sequence.unanswered -= 1
            if sequence.request.wants == "cache":
                updates += [self._hold(sequence)] if sequence.finish_reason() else []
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
                if sequence.request.is_continued:
                    self._keep_partial(sequence)
                self.remove(result.id)
            elif result.token_ids and len(sequence.tokens) == self._short_length + 1:
                self._preempt(sequence)  # its cache was rotated as a short sequence's
            is_bulky = update.arrays or update.logprobs or update.prompt_logprobs  # these pile up in the caller
            if ended or is_bulky or (update.token_ids and (sequence.request.incremental or sequence.generated == 1)):
                updates += _token_by_token(update) if sequence.request.incremental else [update]
                sequence.unsent = Update(result.id)
        return updates

    def _competing_shares(self, active: list[Sequence]) -> list[RequestGroup]:
        """Those that run, and as many of the others as the step has room for: thousands may be waiting."""
        shares = [self._shares[call] for call in dict.fromkeys([each.call for each in active])]
        if not self._waiting:
            return shares
        idle = (share for share in self._shares.values() if not share.running and not share.is_paused)
        return [*shares, *islice(idle, max(1, self._capacity.step_outputs - len(shares)))]

    def _admit(self, step: Step, share: RequestGroup | None) -> Sequence | None:
        if share is None:
            return None
        sequence = next(iter(share.waiting.values()))
        tokens, embedded = sequence.tokens, sequence.request.embedded
        root = EMPTY_LONG_PREFIX if len(tokens) > self._short_length else EMPTY_PREFIX
        root -= 2 * embedded.digest if embedded else 0
        if sequence.request.wants == "room":
            if blocks := self._take(share, blocks_for(len(tokens), self._size)):
                sequence.blocks, sequence.prefix = blocks, root
                self._unscheduled.append(self._hold(sequence))
            return None
        reused = self.pool.find_prefix(tokens, sequence.next_output, root) if self._capacity.paged else []
        prefix, cached = reused[-1].serial if reused else root, len(reused) * self._size
        copied, length = self.pool.find_partial(prefix, tokens[cached : min(sequence.next_output, cached + self._size)])
        if embedded and embedded.vectors is None and cached + length < embedded.count:
            self._unscheduled.append(
                Update(sequence.request.id, error=Evicted("The prompt's vectors have left the cache."))
            )
            self.remove(sequence.request.id)
            return None
        reach = self._reach_of(sequence)
        behind = reach.behind(cached + length) if reach else range(0)
        shared = [FREED if index in behind else each.block for index, each in enumerate(reused)]
        needed = blocks_for(len(tokens), self._size) - len(reused)
        if reach:  # it takes the others as it frees these
            needed = min(needed, max(1, reach.least_blocks - len(shared) + shared.count(FREED)))
        if (blocks := self._take(share, needed, shared)) is None:
            return None
        sequence.blocks, sequence.cached, sequence.prefix, sequence.copied = blocks, cached + length, prefix, copied
        if not sequence.opened:
            sequence.opened, sequence.tokens = True, list(tokens)
            step.opened.append(sequence.request)
        request_id = sequence.request.id
        self._running[request_id] = share.running[request_id] = share.waiting.pop(request_id)
        del self._waiting[request_id]
        return sequence

    def _take(self, share: RequestGroup, count: int, shared: list[int] | None = None) -> list[int] | None:
        """If another call should make way, it does so before the next step, when it has no chunk under way."""
        blocks = self.pool.take(count, shared or ())
        if blocks is None and victim_for(share, count, self._shares.values()):
            self._shortage = share, max(count, self.pool.free + 1)
        return blocks

    def _end_shortage(self) -> None:
        if self._shortage is None:
            return
        (share, blocks), self._shortage = self._shortage, None
        while share and self.pool.free < blocks:
            if not (victim := victim_for(share, blocks, self._shares.values())) or victim.unanswered:
                return
            self._preempt(victim)

    def _take_out(self, request_id: int) -> Sequence | None:
        if sequence := self._running.pop(request_id, None) or self._waiting.pop(request_id, None):
            share = self._shares[sequence.call]
            del (share.running if request_id in share.running else share.waiting)[request_id]
            if not share:
                del self._shares[sequence.call]
        return sequence

    def _hold(self, sequence: Sequence) -> Update:
        self._take_out(sequence.request.id)
        self._holding[sequence.request.id] = sequence
        return Update(sequence.request.id, answers=[list(sequence.blocks)])

    def _reach_of(self, sequence: Sequence) -> Reach | None:
        return None if sequence.request.wants == "cache" else self._reach

    def _make_room(self, sequence: Sequence) -> bool:
        """Finds a block for the next token, by preempting those that have more, then younger ones, then this one."""
        self._free_behind(sequence)
        share = self._shares[sequence.call]
        while sequence.cached == len(sequence.blocks) * self._size:
            if block := self.pool.take(1):
                sequence.blocks += block
                break
            youngest = share.youngest if len(share.running) > 1 else next(reversed(self._running.values()))
            victim = victim_for(share, 1, self._shares.values()) or youngest
            if victim.unanswered:  # its results would be lost
                self._shortage = share, 1
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _room_up_to(self, sequence: Sequence, end: int) -> int:
        """Takes blocks that are free, and returns how far they go."""
        if count := min(self.pool.free, max(0, blocks_for(end, self._size) - len(sequence.blocks))):
            sequence.blocks += self.pool.take(count) or []
        return min(end, len(sequence.blocks) * self._size)

    def _free_behind(self, sequence: Sequence) -> None:
        # A step that runs ahead has yet to offer the block of its token for reuse.
        reach = self._reach_of(sequence)
        for index in reversed(reach.behind(min(sequence.cached, len(sequence.tokens) - 1)) if reach else ()):
            if sequence.blocks[index] == FREED:
                break
            self.pool.release([sequence.blocks[index]])
            sequence.blocks[index] = FREED

    def _plan_drafts(self, step: Step, most: int) -> dict[int, Draft]:
        if self._speculator is None:
            return {}
        rooms = {}
        for sequence in (self._running[chunk.request] for chunk in step.chunks):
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

    def _keep_partial(self, sequence: Sequence) -> None:
        index, filled = divmod(sequence.cached, self._size)
        if filled and self._capacity.paged:
            self.pool.remember_partial(
                sequence.blocks[index], sequence.prefix, sequence.tokens[: sequence.cached], index
            )

    def _preempt(self, sequence: Sequence) -> None:
        """It will compute again whatever part of its cache has been reused by then."""
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        request_id, share = sequence.request.id, self._shares[sequence.call]
        self._waiting[request_id] = share.waiting[request_id] = share.running.pop(request_id)
        share.waiting.move_to_end(request_id, last=False)
        del self._running[request_id]

    def _cut_chunk(self, sequence: Sequence, tokens: int, outputs: int) -> Chunk:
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
        sequence.unanswered, sequence.last_step = sequence.unanswered + 1, self._steps
        self._remember(sequence, start)  # later chunks of this step may share them: a layer stores before it attends
        return chunk

    def _remember(self, sequence: Sequence, start: int) -> None:
        """Offers the blocks for reuse that the tokens from `start` on have filled."""
        for index in range(start // self._size, sequence.cached // self._size):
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
