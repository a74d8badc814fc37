"""Each sequence's block tables, one for each group of layers: filling, growing and freeing them."""

from collections.abc import Iterable
from itertools import islice, zip_longest
from typing import NamedTuple

from shardwise.backends.cache_spec import Reach, blocks_for
from shardwise.backends.interface import FREED, Capacity
from shardwise.engine.kv_cache.block_pool import EMPTY_LONG_PREFIX, EMPTY_PREFIX, BlockPool, Prefix
from shardwise.engine.kv_cache.state_manager import StateManager
from shardwise.engine.kv_cache.state_pool import Snapshot
from shardwise.engine.kv_cache.window_table import WindowTable
from shardwise.engine.sequence import Sequence


class Admission(NamedTuple):
    """What a waiting sequence would start with."""

    cached: int  # the tokens that it need not compute
    root: int
    prefixes: list[Prefix]
    shared: list[list[int]]  # by group: the start of its table
    new: list[int]  # by group: how many blocks follow those
    sources: list[int]  # by group, if its first new block is to be a copy
    snapshot: Snapshot | None  # of the recurrent state, at `cached`
    known: int  # the tokens in full blocks that the KV cache has, whether or not there is a snapshot after them


class KVCacheManager:
    def __init__(self, capacity: Capacity, short_length: float) -> None:
        self._pool = BlockPool(capacity.cache_blocks, capacity.block_tokens)
        self._size, self._reaches = capacity.block_tokens, capacity.groups.reaches
        self._is_paged, self._short_length = capacity.paged, short_length
        self.has_windows = any(self._reaches)
        self.states = StateManager(capacity, self._pool) if capacity.state_slots else None

    @property
    def free(self) -> int:
        return self._pool.free

    def plan_admission(self, sequence: Sequence) -> Admission:
        """Finds the longest start of its text that every group still has enough of, and any state a snapshot."""
        tokens = sequence.all_keys
        embedded, reaches = sequence.request.embedded, self._reaches_of(sequence)
        root = EMPTY_LONG_PREFIX if len(tokens) > self._short_length else EMPTY_PREFIX
        # Vectors and an adapter change every key after them, so each pair of those has an empty prefix of its own.
        root -= 2 * ((embedded.digest << 32 if embedded else 0) + sequence.adapter)
        limit = sequence.next_output if self._reuses(sequence) and sequence.request.wants != "room" else 0
        prefixes = self._usable(self._pool.find_prefixes(tokens, limit, root), reaches)
        cached = known = len(prefixes) * self._size
        if self.states:
            snapshot = self._latest(self.states.snapshots(sequence, root, prefixes, limit), prefixes, reaches)
            count, length = divmod(snapshot.position if snapshot else 0, self._size)
            prefixes, cached, sources = prefixes[:count], count * self._size, snapshot.blocks if snapshot else []
        else:
            snapshot, previous = None, prefixes[-1].serial if prefixes else root
            sources, length = self._pool.find_partial(previous, tokens[cached : min(limit, cached + self._size)])
        shared, new = [], []
        for group, reach in enumerate(reaches):
            behind = self._behind(reach, cached + length)
            shared.append([FREED if index in behind else each.blocks[group] for index, each in enumerate(prefixes)])
            new.append(blocks_for(len(tokens), self._size) - len(prefixes))
            if reach:  # it takes the others as it frees these
                least = reach.least_blocks(self._size) + blocks_for(sequence.longest_run, self._size)
                new[-1] = min(new[-1], max(1, least - len(prefixes) + len(behind)))
        return Admission(cached + length, root, prefixes, shared, new, sources, snapshot, known)

    def admit(self, sequence: Sequence, admission: Admission) -> bool:
        """False if there is no room."""
        shared = [block for table in admission.shared for block in table if block != FREED]
        if (taken := self._pool.take(sum(admission.new), shared)) is None:
            return False
        # A source may just have been taken. It then stays where it is, or another group's copy could overwrite it.
        kept = {group: block for group, block in enumerate(admission.sources) if block in taken}
        blocks = (block for block in taken if block not in kept.values())
        tables = [
            [*table, kept[group] if group in kept else next(blocks), *islice(blocks, count - 1)]
            for group, (table, count) in enumerate(zip(admission.shared, admission.new, strict=True))
        ]
        sequence.tables = [
            WindowTable(each) if reach else each for each, reach in zip(tables, self._reaches, strict=True)
        ]
        targets = [table[len(admission.prefixes)] for table in sequence.tables]
        sequence.copies = tuple(zip(admission.sources, targets, strict=False))
        sequence.cached, sequence.root, sequence.prefixes = admission.cached, admission.root, admission.prefixes
        sequence.slots = min(map(len, sequence.tables)) * self._size
        return True

    def lacking(self, sequence: Sequence, end: int) -> int:
        """How many more blocks it needs for the positions before `end`."""
        if end <= sequence.slots:
            return 0
        return sum(max(0, blocks_for(end, self._size) - len(table)) for table in sequence.tables)

    def grow(self, sequence: Sequence, end: int) -> int:
        """Takes blocks that are free for the positions before `end`, and returns how far they go."""
        if end <= sequence.slots:
            return end
        count = blocks_for(end, self._size)
        while self.lacking(sequence, count * self._size) > self.free:
            count -= 1
        for table in sequence.tables:
            table += self._pool.take(max(0, count - len(table))) or []
        sequence.slots = count * self._size
        return min(end, sequence.slots)

    def free_behind(self, sequence: Sequence) -> None:
        """Frees the blocks that have left their group's window."""
        if not self.has_windows:
            return
        # A step that runs ahead has yet to offer the block of its token for reuse.
        position = min(sequence.cached, len(sequence.tokens) - 1)
        for table, reach in zip(sequence.tables, self._reaches_of(sequence), strict=True):
            behind = self._behind(reach, position)
            first = behind.stop
            while first > behind.start and table[first - 1] != FREED:
                first -= 1
            if first < behind.stop:
                self._pool.release(table[first : behind.stop])
                table[first : behind.stop] = [FREED] * (behind.stop - first)

    def remember(self, sequence: Sequence) -> None:
        """Offers the blocks for reuse that it has filled since the last time."""
        while (index := len(sequence.prefixes)) < sequence.cached // self._size and self._reuses(sequence):
            sequence.prefixes.append(self._pool.remember(*self._contents(sequence, index)))

    def remember_partial(self, sequence: Sequence) -> None:
        """A snapshot keeps its own last block."""
        if self._reuses(sequence) and not self.states and sequence.cached % self._size:
            self._pool.remember_partial(*self._contents(sequence, sequence.cached // self._size))

    def release(self, sequence: Sequence) -> None:
        """The end of a text is evicted before its start."""
        if self.states:
            self.states.release(sequence)
        blocks = [block for row in zip_longest(*sequence.tables, fillvalue=FREED) for block in row]
        if self.has_windows:
            self._take_back(blocks, sequence.prefixes)
        self._pool.release(block for block in reversed(blocks) if block != FREED)
        sequence.tables, sequence.prefixes, sequence.slots = [], [], 0

    def _take_back(self, blocks: list[int], prefixes: list[Prefix]) -> None:
        """Puts in those that it freed behind its windows, or a shared system prompt's would be evicted first.

        Not if some are gone already. The last window is then worth more than the rest.
        """
        known = [block for prefix in prefixes for block in prefix.blocks]
        freed = {place: block for place, block in enumerate(known) if blocks[place] == FREED}
        if FREED not in freed.values():
            self._pool.take(0, list(freed.values()))
            for place, block in freed.items():
                blocks[place] = block

    def _latest(
        self, snapshots: Iterable[Snapshot], prefixes: list[Prefix], reaches: tuple[Reach | None, ...]
    ) -> Snapshot | None:
        """The first before which every window still has its blocks."""
        for snapshot in snapshots:
            before = prefixes[: snapshot.position // self._size]
            if len(self._usable(before, reaches)) == len(before):
                return snapshot
        return None

    def _usable(self, prefixes: list[Prefix], reaches: tuple[Reach | None, ...]) -> list[Prefix]:
        """A full group needs all of a prefix's blocks, and a window's group only the last."""
        count = len(prefixes)
        for index in reversed(range(count)):
            if FREED in (blocks := prefixes[index].blocks) and any(
                block == FREED and index not in self._behind(reach, count * self._size)
                for block, reach in zip(blocks, reaches, strict=True)
            ):
                count = index
        return prefixes[:count]

    def _contents(self, sequence: Sequence, index: int) -> tuple[list[int], int, list[int]]:
        """Its blocks at that place, the serial number of the prefix before them, and their tokens."""
        previous = sequence.prefixes[index - 1].serial if index else sequence.root
        tokens = sequence.keys(index * self._size, min(sequence.cached, (index + 1) * self._size))
        return [table[index] for table in sequence.tables], previous, tokens

    def _reuses(self, sequence: Sequence) -> bool:
        return self._is_paged and not sequence.has_own_cache

    def _reaches_of(self, sequence: Sequence) -> tuple[Reach | None, ...]:
        """A cache file has every token of every layer."""
        keeps_all = sequence.request.wants in ("cache", "room") or sequence.has_own_cache
        return (None,) * len(self._reaches) if keeps_all else self._reaches

    def _behind(self, reach: Reach | None, position: int) -> range:
        return reach.behind(position, self._size) if reach else range(0)
