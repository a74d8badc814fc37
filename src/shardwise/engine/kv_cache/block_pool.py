"""The cache's blocks: who uses them, and which hold a prefix that a later prompt can reuse."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from shardwise.backends.interface import FREED

# A block is known by its tokens and the serial number of the prefix before it. Serial numbers
# are never reused, so unlike a hash, a key cannot match the wrong text.
_Key = tuple[int, tuple[int, ...]]
# Serial numbers of the empty prefix. Under LongRoPE, short and long sequences cannot share blocks.
EMPTY_PREFIX, EMPTY_LONG_PREFIX = 0, -1
_MOST_PARTIAL = 512  # the beams of a few steps


class Prefix(NamedTuple):
    key: _Key
    serial: int
    blocks: list[int]  # that hold its last tokens, by group; FREED once one is evicted


class BlockPool:
    def __init__(self, size: int, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._blank = list(reversed(range(size)))  # used before any known block is given up
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused but still known, oldest first
        self._users = [0] * size
        self._prefixes: dict[_Key, Prefix] = {}
        self._by_block: dict[int, Prefix] = {}
        self._partial: OrderedDict[_Key, Prefix] = OrderedDict()  # those whose blocks are not full, oldest first
        self._marks: dict[int, set[Hashable]] = {}  # by block: what else needs its contents
        self._serials = itertools.count(EMPTY_PREFIX + 1)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """`count` new blocks, and one more use of the `shared` ones. None if there is no room."""
        if count + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [self._blank.pop() if self._blank else self._evict(next(iter(self._idle))) for _ in range(count)]
        for block in itertools.chain(shared, blocks):
            self._users[block] += 1
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        """They will be evicted in this order."""
        for block in blocks:
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._by_block or block in self._marks:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def mark(self, blocks: Iterable[int], mark: Hashable) -> None:
        """These are in use. Like known blocks, they will keep their contents, and the mark, until they are evicted."""
        for block in blocks:
            self._marks.setdefault(block, set()).add(mark)

    def are_marked(self, blocks: Iterable[int], mark: Hashable) -> bool:
        return all(mark in self._marks.get(block, ()) for block in blocks)

    def unmark(self, blocks: Iterable[int], mark: Hashable) -> None:
        for block in blocks:
            if self._marks.get(block) == {mark}:
                del self._marks[block]
                self._drop_if_unknown(block)
            elif block in self._marks:
                self._marks[block].discard(mark)

    def find_prefixes(self, tokens: Sequence[int], limit: int, root: int) -> list[Prefix]:
        """One for each known full block that the first `limit` tokens start with."""
        found, size = list[Prefix](), self._block_tokens
        for start in range(0, limit - size + 1, size):
            prefix = self._prefixes.get((found[-1].serial if found else root, tuple(tokens[start : start + size])))
            if prefix is None:
                break
            found.append(prefix)
        return found

    def find_partial(self, previous: int, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Blocks to copy that have the longest start of these tokens after a prefix, and that length."""
        for length in range(min(len(tokens), self._block_tokens - 1) if self._partial else 0, 0, -1):
            if (prefix := self._partial.get((previous, tuple(tokens[:length])))) and FREED not in prefix.blocks:
                return list(prefix.blocks), length
        return [], 0

    def remember(self, blocks: Sequence[int], previous: int, tokens: Sequence[int]) -> Prefix:
        """Offers each group's block of these tokens for reuse, unless one that is known is in use.

        An idle one would be evicted before the blocks that follow these, which would then be lost too.
        """
        key = previous, tuple(tokens)
        prefix = self._prefixes.get(key) or Prefix(key, next(self._serials), [FREED] * len(blocks))
        for group, block in enumerate(blocks):
            if block not in self._by_block and ((known := prefix.blocks[group]) == FREED or known in self._idle):
                if self._by_block.pop(known, None):
                    self._drop_if_unknown(known)
                prefix.blocks[group], self._by_block[block], self._prefixes[key] = block, prefix, prefix
        return prefix

    def remember_partial(self, blocks: Sequence[int], previous: int, tokens: Sequence[int]) -> None:
        """They serve only for a moment, so they must not crowd out whole prompts."""
        if (prefix := self.remember(blocks, previous, tokens)).key in self._prefixes:
            self._partial[prefix.key] = prefix
        if len(self._partial) > _MOST_PARTIAL:
            oldest = next(iter(self._partial.values()))
            self._blank += [self._evict(block) for block in oldest.blocks if block in self._idle]

    def _drop_if_unknown(self, block: int) -> None:
        if block in self._idle and block not in self._by_block and block not in self._marks:
            self._blank.append(self._evict(block))

    def _evict(self, block: int) -> int:
        del self._idle[block]
        self._marks.pop(block, None)
        if (prefix := self._by_block.pop(block, None)) is None:
            return block
        prefix.blocks[prefix.blocks.index(block)] = FREED
        if max(prefix.blocks) == FREED:
            del self._prefixes[prefix.key]
            self._partial.pop(prefix.key, None)
        return block
