"""The cache's blocks: who uses them, and which hold a prefix that a later prompt can reuse."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardwise.backends.interface import FREED

# A full block is known by its tokens and the serial number of the prefix before it. Serial numbers
# are never reused, so unlike a hash, a key cannot match the wrong text.
_Key = tuple[int, tuple[int, ...]]
# Serial numbers of the empty prefix. Under LongRoPE, short and long sequences cannot share blocks.
EMPTY_PREFIX, EMPTY_LONG_PREFIX = 0, -1
_MOST_PARTIAL = 512  # the beams of a few steps


class Prefix(NamedTuple):
    block: int
    serial: int


class BlockPool:
    def __init__(self, size: int, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._blank = list(reversed(range(size)))  # used before any known block is given up
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused but still known, oldest first
        self._users = [0] * size
        self._prefixes: dict[_Key, Prefix] = {}
        self._keys: dict[int, _Key] = {}
        self._partial: OrderedDict[int, None] = OrderedDict()  # known blocks that are not full, oldest first
        self._serials = itertools.count(EMPTY_PREFIX + 1)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find_prefix(self, tokens: Sequence[int], limit: int, root: int) -> list[Prefix]:
        """The known blocks that the first `limit` tokens start with."""
        found: list[Prefix] = []
        for index in range(limit // self._block_tokens):
            prefix = self._prefixes.get(self._key(found[-1].serial if found else root, tokens, index))
            if prefix is None:
                break
            found.append(prefix)
        return found

    def find_partial(self, previous: int, tokens: Sequence[int]) -> tuple[int | None, int]:
        """A block to copy that has the longest start of these tokens after a prefix, and that length."""
        for length in range(min(len(tokens), self._block_tokens - 1) if self._partial else 0, 0, -1):
            if prefix := self._prefixes.get((previous, tuple(tokens[:length]))):
                return prefix.block, length
        return None, 0

    def remember_partial(self, block: int, previous: int, tokens: Sequence[int], index: int) -> None:
        """They serve only for a moment, so they must not crowd out whole prompts."""
        self.remember(block, previous, tokens, index)
        if block in self._keys:
            self._partial[block] = None
        if len(self._partial) > _MOST_PARTIAL and (oldest := next(iter(self._partial))) in self._idle:
            self._blank.append(self._evict(oldest))

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The `shared` blocks, which may be FREED, and `count` new ones. None if there is no room."""
        if count + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [
            *shared,
            *(self._blank.pop() if self._blank else self._evict(next(iter(self._idle))) for _ in range(count)),
        ]
        for block in blocks:
            self._users[block] += block != FREED
        return blocks

    def remember(self, block: int, previous: int, tokens: Sequence[int], index: int) -> int:
        """Offers a sequence's full block `index` for reuse, and returns its prefix's serial number."""
        key = self._key(previous, tokens, index)
        if key not in self._prefixes:
            self._prefixes[key], self._keys[block] = Prefix(block, next(self._serials)), key
        return self._prefixes[key].serial

    def release(self, blocks: Iterable[int]) -> None:
        """The end of a text is forgotten before its start."""
        for block in reversed([each for each in blocks if each != FREED]):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _evict(self, block: int) -> int:
        del self._idle[block]
        self._partial.pop(block, None)
        del self._prefixes[self._keys.pop(block)]
        return block

    def _key(self, previous: int, tokens: Sequence[int], index: int) -> _Key:
        return previous, tuple(tokens[index * self._block_tokens : (index + 1) * self._block_tokens])
