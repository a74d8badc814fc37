"""The slots for recurrent states: who uses them, and which hold a snapshot that a later prompt can start from."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwise.engine.kv_cache.block_pool import BlockPool


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The state after some full blocks and a tail of fewer tokens. Its slot is never written again."""

    slot: int
    position: int
    previous: int  # the serial number of the prefix that those blocks make
    tail: tuple[int, ...]
    blocks: list[int]  # that start with the tail's keys and values, by group; none without a tail
    rounds: "list[Snapshot] | None" = None  # if the caller decodes in rounds: the latest of that generation


class StatePool:
    def __init__(self, size: int, blocks: BlockPool) -> None:
        self._blocks = blocks
        self._blank = list(reversed(range(size)))  # the last to be freed is used first, so few take memory on a CPU
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused snapshots, oldest first
        self._spare: set[int] = set()  # which join those at the front
        self._users = [0] * size
        self._by_slot: dict[int, Snapshot] = {}
        self._by_prefix: dict[int, dict[tuple[int, ...], Snapshot]] = {}  # and then by tail

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def is_idle(self, slot: int) -> bool:
        return slot in self._idle

    def take(self) -> int:
        """One must be free."""
        if not self._blank:
            self.forget(self._by_slot[next(iter(self._idle))])
        return self.hold(self._blank.pop())

    def hold(self, slot: int) -> int:
        self._idle.pop(slot, None)
        self._users[slot] += 1
        return slot

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._users[slot] -= 1
            if self._users[slot]:
                continue
            if slot in self._by_slot:
                self._idle[slot] = None
                self._idle.move_to_end(slot, last=slot not in self._spare)
            else:
                self._blank.append(slot)
            self._spare.discard(slot)

    def evict_first(self, slot: int) -> None:
        """It is in use. Once it is not, its snapshot goes before the others, unless a prompt starts from it."""
        self._spare.add(slot)

    def has_any_after(self, previous: int) -> bool:
        return previous in self._by_prefix

    def find(self, previous: int, tail: Sequence[int]) -> Snapshot | None:
        """Only one whose tail is still in the KV cache."""
        snapshot = self._by_prefix.get(previous, {}).get(tuple(tail))
        if snapshot and not self._blocks.are_marked(snapshot.blocks, snapshot):
            self.forget(snapshot)
            return None
        return snapshot

    def remember(self, snapshot: Snapshot) -> None:
        """Its slot and its blocks must be in use, and `find` must have found none like it."""
        self._by_slot[snapshot.slot] = self._by_prefix.setdefault(snapshot.previous, {})[snapshot.tail] = snapshot
        self._blocks.mark(snapshot.blocks, snapshot)

    def forget(self, snapshot: Snapshot) -> None:
        if self._by_slot.get(snapshot.slot) is not snapshot:
            return
        del self._by_slot[snapshot.slot], self._by_prefix[snapshot.previous][snapshot.tail]
        if not self._by_prefix[snapshot.previous]:
            del self._by_prefix[snapshot.previous]
        self._blocks.unmark(snapshot.blocks, snapshot)
        if snapshot.slot in self._idle:
            del self._idle[snapshot.slot]
            self._blank.append(snapshot.slot)
