"""Each sequence's recurrent state: the slots that it moves through, and where it leaves snapshots."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from shardwise.backends.interface import NO_STATE, Capacity, Segment
from shardwise.engine.kv_cache.block_pool import BlockPool, Prefix
from shardwise.engine.kv_cache.state_pool import Snapshot, StatePool
from shardwise.engine.sequence import Sequence
from shardwise.protocol.draft_tree import Draft

# A chat template may write a prompt's last tokens, which open the reply, in another way once they are history.
_UNSETTLED_TOKENS = 8
_QUESTION_TOKENS = 256  # at the end of a long prompt, in place of which the next may ask something else


@dataclass
class _Progress:
    """It holds each slot once for each time that it names it."""

    own: int  # which it writes
    current: int  # which has its state: its own, a snapshot, or NO_STATE
    position: int  # of that state
    stops: list[int]  # the positions at which it is still to leave a snapshot, ascending
    rounds: list[Snapshot] | None
    drafted: list[int] = field(default_factory=list)  # the slot of each node of its draft


class StateManager:
    """A state cannot be rewound, so a sequence starts from a snapshot or from nothing."""

    def __init__(self, capacity: Capacity, blocks: BlockPool) -> None:
        self._pool, self._size = StatePool(capacity.state_slots, blocks), capacity.block_tokens
        self._most_sequences = capacity.most_sequences
        self._reserve = max(2, capacity.state_slots - self._most_sequences)  # of snapshots, which drafts leave alone
        self._sequences: dict[Sequence, _Progress] = {}
        # Of the step being scheduled. Its chunks run side by side, so none may use a slot that another writes.
        self._used: list[int] = []
        self._written: set[int] = set()

    @property
    def free(self) -> int:
        return self._pool.free

    @property
    def used_share(self) -> float:
        return len(self._sequences) / self._most_sequences

    @property
    def is_full(self) -> bool:
        return len(self._sequences) >= self._most_sequences

    def snapshots(self, sequence: Sequence, root: int, prefixes: list[Prefix], limit: int) -> Iterator[Snapshot]:
        """Those within its first `limit` tokens, whose full blocks are `prefixes`. The latest comes first."""
        for count in reversed(range(len(prefixes) + 1)):
            previous, start = prefixes[count - 1].serial if count else root, count * self._size
            if self._pool.has_any_after(previous):
                ends = range(min(limit, start + self._size - 1), start - 1, -1)
                yield from filter(None, (self._pool.find(previous, self._tail(sequence, end)) for end in ends))

    def is_pending(self, snapshot: Snapshot | None) -> bool:
        """Whether it can be read only from the next step on."""
        return snapshot is not None and snapshot.slot in self._written

    def has_room(self, snapshot: Snapshot | None) -> bool:
        """For one more sequence, which starts there."""
        return not self.is_full and self.free > (snapshot is not None and self._pool.is_idle(snapshot.slot))

    def admit(self, sequence: Sequence, snapshot: Snapshot | None, known: int, following: Sequence | None) -> None:
        """Its first `known` tokens are those of an earlier text. The `following` one is to be admitted next."""
        current = self._pool.hold(snapshot.slot) if snapshot else NO_STATE
        rounds = None
        if sequence.request.is_continued:
            rounds = snapshot.rounds if snapshot and snapshot.rounds is not None else []
            # Each round leaves a snapshot. They would crowd out all others if those of finished rounds stayed.
            for each in [each for each in rounds if each.position < sequence.cached]:
                rounds.remove(each)
                self._pool.forget(each)
        if known <= sequence.cached + self._size:  # as in many a chat's turn; one block is not worth a slot
            known = 0
        stops = self._stops(sequence, [known, _common_length(sequence, following, self._size)])
        self._sequences[sequence] = _Progress(self._pool.take(), current, sequence.cached, stops, rounds)

    def segments(self, sequence: Sequence) -> tuple[Segment, ...]:
        """For its chunk in this step, which ends at `sequence.cached`."""
        progress, segments = self._sequences[sequence], []
        start, source = progress.position, progress.current
        while progress.stops and progress.stops[0] <= sequence.cached:
            stop = progress.stops.pop(0)
            if self.free and not self._pool.find(*self._key(sequence, stop)):
                self._used.append(slot := self._pool.take())
                self._written.add(slot)
                self._remember(sequence, stop, slot, None)
                if stop == len(sequence.request.prompt):  # another is only a few tokens back, and serves more prompts
                    self._pool.evict_first(slot)
                segments.append(Segment(stop - start, source, slot))
                start, source = stop, slot
        if start < sequence.cached:
            segments.append(Segment(sequence.cached - start, source, progress.own))
        if segments[-1].target != progress.current:
            self._used += [progress.current] * (progress.current != NO_STATE)
            progress.current = self._pool.hold(segments[-1].target)
        progress.position = sequence.cached
        return tuple(segments)

    def end_step(self) -> None:
        """Ranks run the steps in order, so the next may write what this one reads."""
        self._pool.release(self._used)
        self._used, self._written = [], set()

    def place_draft(self, sequence: Sequence, draft: Draft) -> Draft:
        """As many of its first nodes as can have a slot each, so that any of them may turn out to be the last."""
        drafted = [self._pool.take() for _ in range(min(len(draft), self.free - self._reserve))]
        self._sequences[sequence].drafted = drafted
        return tuple(node._replace(slot=slot) for node, slot in zip(draft, drafted, strict=False))

    def end_draft(self, sequence: Sequence, kept: list[int]) -> None:
        """`kept` has the nodes whose tokens stay in the cache, in order."""
        progress = self._sequences[sequence]
        spent, progress.drafted = progress.drafted, []
        if kept:
            last = spent.pop(kept[-1])
            spent += progress.own, progress.current
            progress.own, progress.current = last, self._pool.hold(last)
            progress.position += len(kept)
        self._pool.release(spent)

    def slot_of(self, sequence: Sequence) -> int:
        """That which has its state, or is to get it from the caller."""
        progress = self._sequences[sequence]
        return progress.own if progress.current == NO_STATE else progress.current

    def note_filled(self, sequence: Sequence) -> None:
        """The caller has written its state at `sequence.cached`."""
        progress = self._sequences[sequence]
        progress.current, progress.position = self._pool.hold(progress.own), sequence.cached

    def release(self, sequence: Sequence) -> None:
        """Its state becomes a snapshot. It must still have its blocks."""
        if (progress := self._sequences.pop(sequence, None)) is None:
            return
        position, own = progress.position, progress.own
        # After an error, the state may be past the tokens.
        is_sound = progress.current == own and 0 < position == sequence.cached <= len(sequence.tokens)
        if is_sound and not self._pool.find(*self._key(sequence, position)):
            self._remember(sequence, position, own, progress.rounds)
        self._pool.release([*progress.drafted, own, *[progress.current] * (progress.current != NO_STATE)])

    def _stops(self, sequence: Sequence, forks: list[int]) -> list[int]:
        """Where other texts part from it, before any question, a little before its prompt's end, and at that end."""
        request = sequence.request
        settled = max(0, len(request.prompt) - _UNSETTLED_TOKENS) // self._size * self._size
        stops = {settled, *(min(each, settled) for each in forks)}
        if settled > sequence.cached + 2 * _QUESTION_TOKENS:
            stops.add(settled - _QUESTION_TOKENS)
        if request.sampling.max_tokens > 1:  # or else it ends there anyway
            stops.add(len(request.prompt))
        return sorted(each for each in stops if each > sequence.cached)

    def _remember(self, sequence: Sequence, position: int, slot: int, rounds: list[Snapshot] | None) -> None:
        previous, tail = self._key(sequence, position)
        blocks = [table[position // self._size] for table in sequence.tables] if tail else []
        self._pool.remember(snapshot := Snapshot(slot, position, previous, tail, blocks, rounds))
        if rounds is not None:
            rounds.append(snapshot)

    def _key(self, sequence: Sequence, position: int) -> tuple[int, tuple[int, ...]]:
        count = position // self._size
        return sequence.prefixes[count - 1].serial if count else sequence.root, self._tail(sequence, position)

    def _tail(self, sequence: Sequence, position: int) -> tuple[int, ...]:
        return tuple(sequence.keys(position - position % self._size, position))


def _common_length(first: Sequence, second: Sequence | None, size: int) -> int:
    """In whole blocks."""
    ours, theirs = first.all_keys, second.all_keys if second else []
    starts = range(0, min(len(ours), len(theirs)) - size + 1, size)
    return next((at for at in starts if ours[at : at + size] != theirs[at : at + size]), len(starts) * size)
