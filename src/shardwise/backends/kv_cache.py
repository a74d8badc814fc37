"""What every backend's cache has: reading and writing whole blocks, in one layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.tensors.dtypes import STORAGE, Array

ITEMS = STORAGE | {"int8": np.dtype(np.int8), "fp8": np.dtype(np.uint8)}


class KVCache(ABC):
    """One rank's. It checks the arguments that indexing would wrap, broadcast or convert."""

    def __init__(self, blocks: int, kv_heads: int, head_dim: int, dtype: str, vectors: int = 2) -> None:
        self.blocks, self.kv_heads, self.head_dim, self.dtype = blocks, kv_heads, head_dim, dtype
        self.vector_count = vectors  # for each token and head

    def read(self, blocks: Sequence[int]) -> Cached:
        """A copy, with BLOCK_TOKENS for each block. Slots that were never written may hold anything."""
        return self._read(self._checked(blocks))

    def write(self, blocks: Sequence[int], cached: Cached) -> None:
        """Takes what any backend's `read` gave, for the same heads and dtype."""
        shape = (len(blocks) * BLOCK_TOKENS, self.vector_count, self.kv_heads)
        scales = None if self.dtype in STORAGE else (shape, STORAGE["float32"])
        wanted = [((*shape, self.head_dim), ITEMS[self.dtype]), scales]
        if (given := [None if each is None else (each.shape, each.dtype) for each in cached]) != wanted:
            raise ValueError(f"the cache takes items and scales of {wanted}, not {given}")
        self._write(self._checked(blocks), cached)

    def widened(self, head_dim: int) -> Self:
        """The same blocks, for a layer whose heads are each as wide as several of these."""
        view = copy(self)
        view.kv_heads, view.head_dim = self.kv_heads * self.head_dim // head_dim, head_dim
        view._join_heads(head_dim // self.head_dim)
        return view

    def _join_heads(self, count: int) -> None:
        raise NotImplementedError

    @abstractmethod
    def _read(self, blocks: Array) -> Cached: ...

    @abstractmethod
    def _write(self, blocks: Array, cached: Cached) -> None: ...

    def _checked(self, blocks: Sequence[int]) -> Array:
        if not all(0 <= block < self.blocks for block in blocks):
            raise ValueError(f"a block lies outside the cache's {self.blocks}")
        return np.array(blocks, np.int64)


class LatentCache(KVCache):
    """A layer's caches of single vectors, as one. What it reads and writes is padded to the widest."""

    def __init__(self, parts: Sequence[KVCache]) -> None:
        super().__init__(parts[0].blocks, 1, max(part.head_dim for part in parts), parts[0].dtype, len(parts))
        self.parts = parts

    def _read(self, blocks: Array) -> Cached:
        items, scales = zip(*(part.read(blocks.tolist()) for part in self.parts), strict=True)
        return Cached(side_by_side(items), None if scales[0] is None else side_by_side(scales))

    def _write(self, blocks: Array, cached: Cached) -> None:
        for index, part in enumerate(self.parts):
            scales = None if cached.scales is None else cached.scales[:, index : index + 1]
            part.write(blocks.tolist(), Cached(cached.items[:, index : index + 1, :, : part.head_dim], scales))


def side_by_side(vectors: Sequence[Array]) -> Array:
    """Joins items or scales along the second axis of `Cached`, with the last padded to the longest."""
    width = max(each.shape[-1] for each in vectors)
    padded = [np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, width - each.shape[-1])]) for each in vectors]
    return np.concatenate(padded, 1)
