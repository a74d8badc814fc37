"""Which earlier tokens a token attends to, under the `attention` option."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shardwise.errors import InvalidArgument, check_integer, check_keywords
from shardwise.tensors.dtypes import Array

MOST_RANDOM_BLOCKS = 14
_MOST_TOKENS = 1 << 24
_OF_WINDOW = ("window", "global_tokens")
_OF_BLOCKS = ("block_size", "local_blocks", "global_blocks", "random_blocks", "seed")


@dataclass(frozen=True)
class Sparsity:
    """In blocks of `block_size` tokens. A window is the case of blocks of one."""

    block_size: int
    local_blocks: int  # the token's own is one of them
    global_blocks: int = 0
    random_blocks: int = 0
    seed: int = 0

    @staticmethod
    def read(given: object) -> "Sparsity":
        if not isinstance(given, Mapping) or not given.keys() & {"window", "block_size"}:
            raise InvalidArgument(
                'attention must be a dict such as {"window": 512, "global_tokens": 4} or '
                f'{{"block_size": 64, "local_blocks": 4, "global_blocks": 1, "random_blocks": 2}}, not {given!r}.'
            )
        check_keywords(map(str, given), _OF_WINDOW if "window" in given else _OF_BLOCKS)

        def number(name: str, low: int, high: int = _MOST_TOKENS) -> int:
            return check_integer(f"attention's {name}", given.get(name, low), low, high)

        if "window" in given:
            return Sparsity(1, number("window", 1), number("global_tokens", 0))
        size = number("block_size", 1)
        counts = number("local_blocks", 1, _MOST_TOKENS // size), number("global_blocks", 0, _MOST_TOKENS // size)
        return Sparsity(size, *counts, number("random_blocks", 0, MOST_RANDOM_BLOCKS), number("seed", 0, 2**64 - 1))

    @property
    def span_count(self) -> int:
        return 2 + self.random_blocks

    def spans(self, positions: Sequence[int] | Array) -> Array:
        """int32 [positions, span_count, start and stop]: the global tokens, the random blocks, and the local ones.

        They ascend and don't overlap. Some may be empty, and the last ends with the position itself.
        """
        stops = np.asarray(positions, np.int64) + 1
        blocks, size = (stops - 1) // self.block_size, self.block_size
        first_local = np.maximum(blocks + 1 - self.local_blocks, 0)
        spans = np.zeros((len(stops), self.span_count, 2), np.int32)
        spans[:, :-1, 1] = np.minimum(first_local, self.global_blocks)[:, None] * size
        spans[:, 1:-1, 0] = spans[:, 1:-1, 1]
        spans[:, -1, 0], spans[:, -1, 1] = first_local * size, stops
        for block in np.unique(blocks).tolist() if self.random_blocks else ():
            if chosen := _random_blocks(self, block):
                spans[blocks == block, -1 - len(chosen) : -1] = (np.array(chosen)[:, None] + [0, 1]) * size
        return spans


@lru_cache(maxsize=4096)
def _random_blocks(pattern: Sparsity, block: int) -> list[int]:
    between = range(pattern.global_blocks, block + 1 - pattern.local_blocks)
    return sorted(random.Random(f"{pattern.seed} {block}").sample(between, min(pattern.random_blocks, len(between))))
