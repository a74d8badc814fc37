"""What a layer keeps in the KV cache, and which blocks of it a token can still see."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwise.backends.sparsity import Sparsity


@dataclass(frozen=True)
class CacheSpec:
    """Pages of keys and values. Layers with equal specs share a block table."""

    window: int | None = None  # None for every token, or how many a token sees, counting itself


def blocks_for(tokens: int, block_tokens: int) -> int:
    return -(-tokens // block_tokens)


class Reach(NamedTuple):
    """No token attends to any but the `first` tokens of its sequence, and the `last` up to itself."""

    first: int
    last: int
    block_tokens: int = 16

    @staticmethod
    def of(sparsity: Sparsity | None, window: int | None, block_tokens: int) -> "Reach | None":
        """`window` is the model's largest, if each of its layers has one."""
        reaches = [Reach(0, window, block_tokens)] if window else []
        if sparsity and not sparsity.random_blocks:
            size = sparsity.block_size
            reaches.append(Reach(sparsity.global_blocks * size, sparsity.local_blocks * size, block_tokens))
        return min(reaches, key=sum, default=None)

    @property
    def least_blocks(self) -> int:
        return blocks_for(self.first, self.block_tokens) + blocks_for(self.last, self.block_tokens) + 1

    def behind(self, position: int) -> range:
        """The blocks that no token from this position on needs."""
        return range(blocks_for(self.first, self.block_tokens), (position + 1 - self.last) // self.block_tokens)
