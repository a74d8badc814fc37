"""Reading and writing a layer's cache for a run of blocks, wherever its heads and positions lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.backends.kv_cache import KVCache
from shardwise.tensors.dtypes import Array


class Transfer(NamedTuple):
    """A question to the ranks."""

    layer: int
    blocks: Sequence[int]
    written: Cached | None = None  # all the heads and positions of those blocks; None to read them


class Piece(NamedTuple):
    """What one rank has read."""

    place: tuple[Array, slice, slice]  # in the whole
    cached: Cached


@dataclass(frozen=True)
class HeldCache:
    cache: KVCache  # which may have more heads, for another layer that shares it
    table: int
    kv_heads: range
    turn: int  # which BLOCK_TOKENS of a block's positions this rank keeps
    spread: int

    def transfer(self, asked: Transfer) -> Piece | None:
        if not self.kv_heads:
            return None
        positions = np.arange(len(asked.blocks) * self.spread * BLOCK_TOKENS).reshape(-1, self.spread, BLOCK_TOKENS)
        place = positions[:, self.turn].ravel(), slice(None), slice(self.kv_heads.start, self.kv_heads.stop)
        if asked.written is None:
            items, scales = self.cache.read(asked.blocks)
            own = np.s_[:, :, : len(self.kv_heads)]
            return Piece(place, Cached(items[own], None if scales is None else scales[own]))
        items, scales = asked.written
        written = Cached(self._padded(items[place]), None if scales is None else self._padded(scales[place]))
        self.cache.write(asked.blocks, written)
        return None

    def _padded(self, values: Array) -> Array:
        spare_heads = self.cache.kv_heads - len(self.kv_heads)
        return np.pad(values, [(0, spare_heads * (axis == 2)) for axis in range(values.ndim)])


def joined(pieces: Sequence[Piece], tokens: int, kv_heads: int) -> Cached:
    """The blocks hold `tokens` in all."""
    sample = pieces[0].cached
    items = np.zeros((tokens, sample.items.shape[1], kv_heads, sample.items.shape[-1]), sample.items.dtype)
    scales = None if sample.scales is None else np.zeros(items.shape[:-1], np.float32)
    for place, cached in pieces:
        items[place] = cached.items
        if scales is not None:
            scales[place] = cached.scales
    return Cached(items, scales)
