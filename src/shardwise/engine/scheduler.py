"""Continuous batching: which tokens of which requests the next step runs. A replica's first rank does this."""

import math
from collections.abc import Iterable
from itertools import islice

from shardwise.backends.interface import NO_STATE, Capacity, Chunk
from shardwise.backends.platform import CPU_QUOTA, Quota
from shardwise.engine.fairness import RequestGroup, next_to_admit, set_quotas, victim_for
from shardwise.engine.kv_cache.manager import Admission, KVCacheManager
from shardwise.engine.sequence import Sequence
from shardwise.engine.speculative.speculator import Room, Speculator
from shardwise.protocol.draft_tree import Draft, SpeculativeConfig
from shardwise.protocol.messages import Evicted, Holding, Load, Request, Step, Update


class Scheduler:
    """Fair between calls, and first come, first served within one.

    The caller admits no request that the whole cache could not hold.
    """

    def __init__(
        self,
        capacity: Capacity,
        short_length: int | None = None,
        speculation: SpeculativeConfig | None = None,
        stages: int = 1,
        least_quota: Quota = CPU_QUOTA,
    ) -> None:
        """That many steps may be scheduled before the first one's results come."""
        self._capacity, self._short_length, self._stages = capacity, short_length or math.inf, stages
        self.cache = KVCacheManager(capacity, self._short_length)
        self._states = self.cache.states
        self._awaits_state = False  # whether the last try to admit a request failed for want of a slot or a snapshot
        self._displaced: Sequence | None = None  # it is to give up its slot before the next step
        self._speculator = Speculator(speculation) if speculation else None
        self._unscheduled: list[Update] = []  # for requests that needed no step
        self._least_quota, self._steps = least_quota, 0
        self._groups: dict[int, RequestGroup] = {}  # by call, oldest first
        self._shortage: tuple[RequestGroup, int] | None = None  # who lacks how many blocks for the next step
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}  # oldest first
        self._holding: dict[int, Sequence] = {}  # whose blocks the caller reads or fills
        self._closed: list[int] = []
        self._sampled = 0
        self._awaits_caller = False  # nothing can run until it gives back the blocks that it holds

    @property
    def has_work(self) -> bool:
        return bool(self._unscheduled) or any(
            any(each.unanswered for each in group.running.values())
            if group.is_paused
            else group.running or not self._awaits_caller
            for group in self._groups.values()
        )

    def load(self, collective_seconds: float) -> Load:
        used = 1 - self.cache.free / self._capacity.cache_blocks
        used = max(used, self._states.used_share) if self._states else used
        return Load(len(self._running), len(self._waiting), used, self._sampled, collective_seconds)

    def add(self, requests: Iterable[Request], call: int | None = None) -> None:
        """By default they are a call of their own."""
        for request in requests:
            call = request.id if call is None else call
            if call not in self._groups:
                self._groups[call] = RequestGroup(self._capacity.step_tokens)
            self._waiting[request.id] = self._groups[call].waiting[request.id] = Sequence(request, call)

    def pause(self, call: int, is_paused: bool) -> None:
        """Its sequences keep their blocks until others need them."""
        if call in self._groups:
            self._groups[call].is_paused, self._awaits_caller = is_paused, False

    def remove(self, request_id: int, is_filled: bool = False) -> None:
        if (sequence := self._holding.pop(request_id, None) or self._take_out(request_id)) is None:
            return
        self._awaits_caller = False
        if self._speculator:
            self._speculator.forget(request_id)
        if is_filled:
            sequence.cached = len(sequence.tokens) - 1  # the last is computed again, for its logits
            self.cache.remember(sequence)
            self.cache.remember_partial(sequence)
            if self._states:
                self._states.note_filled(sequence)
        if sequence.opened:
            self._closed.append(request_id)
        self.cache.release(sequence)

    def schedule(self) -> Step:
        """It has no chunks if nothing can run before some results come, or before `advance` has reported."""
        step = self._fill(Step([], [], []), {})
        if step.chunks:
            tokens = self._capacity.step_tokens - sum(len(chunk.tokens) for chunk in step.chunks)
            outputs = self._capacity.step_outputs - sum(chunk.outputs for chunk in step.chunks)
            closed, self._closed = self._closed, []
            step = step._replace(closed=closed, drafts=self._plan_drafts(step, min(tokens, outputs)))
            if self._states:
                self._states.end_step()
        return step

    def schedule_ahead(self, last: Step) -> Step | None:
        """The step after `last`, before its results. None if it must wait for them."""
        if self._shortage or self._displaced or any(chunk.outputs > 1 for chunk in last.chunks):
            return None
        if self._speculator and not self._speculator.can_sit_out(len(last.chunks)):
            return None
        sampling = (self._running.get(chunk.request) for chunk in last.chunks if chunk.outputs)
        rows = {each: row for row, each in enumerate(sampling) if each and self._goes_on(each)}
        if not (step := self._fill(Step([], [], [], is_ahead=True), rows)).chunks:
            return None
        if self._states:
            self._states.end_step()
        if not self._closed:
            return step
        unread = {chunk.request for chunk in last.chunks}  # the ranks need these until they have read `last`
        closed, self._closed = self._closed, [each for each in self._closed if each in unread]
        return step._replace(closed=[each for each in closed if each not in unread])

    def _goes_on(self, sequence: Sequence) -> bool:
        """With the token that is being sampled for it, as far as can be known."""
        request, length = sequence.request, len(sequence.tokens)
        is_last = length + 1 >= len(request.prompt) + request.sampling.max_tokens
        return sequence.cached == length != self._short_length and not is_last

    def _fill(self, step: Step, rows: dict[Sequence, int]) -> Step:
        """`rows` has the sequences whose next token the last step is still sampling, and in which of its rows."""
        admitted = []
        tokens, outputs = self._capacity.step_tokens, self._capacity.step_outputs
        self._steps += 1
        self._end_shortage()
        self._end_slot_shortage()
        active = self._active()
        groups = self._competing_groups(active)
        set_quotas(groups, self._capacity, self._least_quota)
        resting = {each for group in groups if len(group.running) > group.sequences for each in group.resting(rows)}
        # Each of the steps in flight gets an equal part of the sequences.
        running = [each for each in active if (each in rows or not each.awaits_token) and each not in resting]
        running = running[: -(-len(active) // self._stages)][::-1]
        most, has_blocks = -(-(len(active) + len(self._waiting)) // self._stages), True
        most = min(most, outputs + 1)  # the GPU's tables hold no more, and windows can cut many prompts short
        while tokens > 0 and outputs > 0 and len(step.chunks) < most:
            if running:
                sequence = running.pop()
            elif has_blocks and (new := self._admit(step, next_to_admit(groups), tokens)):
                admitted.append((sequence := new).request.id)
            else:
                break
            group, is_prompt = self._groups[sequence.call], len(sequence.tokens) - sequence.cached > 1
            if sequence.request.id not in self._running or (is_prompt and group.prompt_tokens <= 0):
                continue
            if is_prompt and sequence.least_end - sequence.cached > tokens:
                continue
            if not self._make_room(sequence):
                has_blocks = False
                continue
            if sequence in rows:
                chunk = self._chunk_ahead(sequence, rows[sequence])
            else:
                chunk = self._cut_chunk(sequence, min(tokens, group.prompt_tokens) if is_prompt else 1, outputs)
            sequence.unanswered, sequence.last_step = sequence.unanswered + 1, self._steps
            if images := sequence.request.images:
                chunk = images.put_into(chunk)
            step.chunks.append(chunk._replace(segments=self._states.segments(sequence)) if self._states else chunk)
            tokens, outputs = tokens - len(chunk.tokens), outputs - chunk.outputs
            group.charge(len(chunk.tokens) * is_prompt)
        self._awaits_caller = bool(self._holding) and not (self._running or self._unscheduled)
        return step._replace(admitted=admitted)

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
            self._append(sequence, result)
            updates += (reported := sequence.report(result))
            if reported and (reported[-1].finish_reason or reported[-1].error):
                if sequence.request.is_continued:
                    self.cache.remember_partial(sequence)
                self.remove(result.id)
            elif result.token_ids and len(sequence.tokens) == self._short_length + 1:
                self._preempt(sequence)  # its cache was rotated as a short sequence's
        return updates

    def _append(self, sequence: Sequence, result: Update) -> None:
        cached = sequence.cached
        sequence.tokens += result.token_ids
        self._sampled += len(result.token_ids)
        if self._speculator and sequence.awaits_draft:
            sequence.awaits_draft = False
            self._speculator.learn(result.id, result.path)
        if result.drafted:
            sequence.next_output = len(sequence.tokens) - 1
            sequence.cached = min(sequence.cached + result.in_cache, sequence.next_output)  # not a stop token
        if self._states and not sequence.unanswered:
            self._states.end_draft(sequence, result.path[: max(0, sequence.cached - cached)])
        if result.drafted or (result.token_ids and sequence.awaits_token):  # or it runs ahead, on this token
            self.cache.remember(sequence)

    def _active(self) -> list[Sequence]:
        return [each for each in self._running.values() if not self._groups[each.call].is_paused]

    def _competing_groups(self, active: list[Sequence]) -> list[RequestGroup]:
        """Those that run, and as many of the others as the step has room for: thousands may be waiting."""
        groups = [self._groups[call] for call in dict.fromkeys([each.call for each in active])]
        if not self._waiting:
            return groups
        idle = (group for group in self._groups.values() if not group.running and not group.is_paused)
        return [*groups, *islice(idle, max(1, self._capacity.step_outputs - len(groups)))]

    def _admit(self, step: Step, group: RequestGroup | None, tokens: int) -> Sequence | None:
        if group is None:
            return None
        sequence = next(iter(group.waiting.values()))
        if sequence.longest_run > tokens:  # its first chunk must be in this step, while the blocks that it copies last
            return None
        request, admission = sequence.request, self.cache.plan_admission(sequence)
        if request.embedded and request.embedded.vectors is None and admission.cached < request.embedded.count:
            self._unscheduled.append(Update(request.id, error=Evicted("The prompt's vectors have left the cache.")))
            self.remove(request.id)
            return None
        if not self._has_state_for(group, admission):
            return None
        if not self.cache.admit(sequence, admission):
            # If another call should make way, it does so before the next step, when it has no chunk under way.
            if victim_for(group, blocks := sum(admission.new), self._groups.values()):
                self._shortage = group, max(blocks, self.cache.free + 1)
            return None
        if self._states:
            following = next(islice(group.waiting.values(), 1, None), None)
            self._states.admit(sequence, admission.snapshot, admission.known, following)
        if request.wants == "room":
            self._unscheduled.append(self._hold(sequence))
            return None
        if not sequence.opened:
            sequence.opened, sequence.tokens = True, list(sequence.tokens)
            sequence.unsent.cached_tokens = admission.cached
            step.opened.append(request)
        self._running[request.id] = group.running[request.id] = group.waiting.pop(request.id)
        del self._waiting[request.id]
        return sequence

    def _has_state_for(self, group: RequestGroup, admission: Admission) -> bool:
        """Without a slot for it, a paused call makes way before the next step, or else one with more than its share."""
        if states := self._states:
            is_full, has_room = states.is_full, states.has_room(admission.snapshot)
            self._awaits_state = not has_room or states.is_pending(admission.snapshot)
        else:
            self._awaits_state = is_full = 0 < self._capacity.most_running <= len(self._running)
            has_room = not is_full
        if not has_room:
            others = (each for each in self._groups.values() if each.running)
            largest = max(others, key=lambda each: (each.is_paused, len(each.running)), default=group)
            if largest.is_paused or (is_full and len(largest.running) > len(group.running) + 1):
                self._displaced = largest.youngest
        return not self._awaits_state

    def _end_slot_shortage(self) -> None:
        victim, self._displaced, self._awaits_state = self._displaced, None, False
        if victim and victim.request.id in self._running and not victim.unanswered:
            self._preempt(victim)

    def _end_shortage(self) -> None:
        if self._shortage is None:
            return
        (group, blocks), self._shortage = self._shortage, None
        while group and self.cache.free < blocks:
            if not (victim := victim_for(group, blocks, self._groups.values())) or victim.unanswered:
                return
            self._preempt(victim)

    def _take_out(self, request_id: int) -> Sequence | None:
        if sequence := self._running.pop(request_id, None) or self._waiting.pop(request_id, None):
            group = self._groups[sequence.call]
            del (group.running if request_id in group.running else group.waiting)[request_id]
            if not group:
                del self._groups[sequence.call]
        return sequence

    def _hold(self, sequence: Sequence) -> Update:
        self._take_out(sequence.request.id)
        self._holding[sequence.request.id] = sequence
        slot = self._states.slot_of(sequence) if self._states else NO_STATE
        return Update(sequence.request.id, answers=[Holding(sequence.tables, slot)])

    def _make_room(self, sequence: Sequence) -> bool:
        """Frees blocks for the next token, by preempting those that have more, then younger ones, then this one."""
        self.cache.free_behind(sequence)
        if sequence.cached < sequence.slots and not sequence.request.images:
            return True
        while (lacking := self.cache.lacking(sequence, sequence.least_end)) > self.cache.free:
            group = self._groups[sequence.call]
            youngest = group.youngest if len(group.running) > 1 else next(reversed(self._running.values()))
            victim = victim_for(group, lacking, self._groups.values()) or youngest
            if victim.unanswered:  # its results would be lost
                self._shortage = group, lacking
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _plan_drafts(self, step: Step, most: int) -> dict[int, Draft]:
        if self._speculator is None:
            return {}
        rooms = {}
        for sequence in (self._running[chunk.request] for chunk in step.chunks):
            length = len(sequence.tokens)
            if sequence.generated and sequence.cached == length and not sequence.has_own_cache:
                depth = sequence.request.sampling.max_tokens - sequence.generated - 1
                is_short = length <= self._short_length  # and no draft token may be the one that makes it long
                rooms[sequence.request.id] = Room(
                    sequence.tokens, int(min(depth, self._short_length - length)) if is_short else depth
                )
        step_tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        drafts = self._speculator.plan(rooms, step_tokens, most)
        for request_id, draft in drafts.items():
            sequence = self._running[request_id]
            end = min(sequence.cached + len(draft), self._capacity.context or sequence.cached + len(draft))
            drafts[request_id] = draft[: self.cache.grow(sequence, end) - sequence.cached]
            if self._states:
                drafts[request_id] = self._states.place_draft(sequence, drafts[request_id])
            self._speculator.cut(request_id, len(drafts[request_id]))
            sequence.awaits_draft = bool(drafts[request_id])
        return {request_id: draft for request_id, draft in drafts.items() if draft}

    def _preempt(self, sequence: Sequence) -> None:
        """It will compute again whatever part of its cache has been reused by then."""
        self.cache.release(sequence)
        request_id, group = sequence.request.id, self._groups[sequence.call]
        self._waiting[request_id] = group.waiting[request_id] = group.running.pop(request_id)
        group.waiting.move_to_end(request_id, last=False)
        del self._running[request_id]

    def _cut_chunk(self, sequence: Sequence, tokens: int, outputs: int) -> Chunk:
        start = sequence.cached
        end = min(len(sequence.tokens), start + tokens, sequence.outputs_end(outputs))
        if not self._capacity.paged or sequence.has_own_cache:
            end = len(sequence.tokens)
        end = sequence.chunk_end(self.cache.grow(sequence, sequence.chunk_end(end)))
        wanted, vectors = max(0, end - sequence.next_output), sequence.vectors(start, end)
        own, length = sequence.tokens[start:end], len(sequence.tokens)
        chunk = Chunk(own, start, sequence.tables, wanted, length, sequence.request.id, adapter=sequence.adapter)
        if vectors is not None or sequence.copies:
            chunk, sequence.copies = chunk._replace(vectors=vectors, copies=sequence.copies), ()
        sequence.cached, sequence.next_output = end, max(end, sequence.next_output)
        self.cache.remember(sequence)  # later chunks of this step may share them: a layer stores before it attends
        return chunk

    def _chunk_ahead(self, sequence: Sequence, row: int) -> Chunk:
        start, end = sequence.cached, self.cache.grow(sequence, sequence.cached + 1)
        chunk = Chunk([-1 - row], start, sequence.tables, 1, end, sequence.request.id, adapter=sequence.adapter)
        sequence.cached = sequence.next_output = end
        return chunk
