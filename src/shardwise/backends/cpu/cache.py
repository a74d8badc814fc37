"""One layer's keys and values, as the kernels lay them out (see `CacheHead` in csrc/kernels.h)."""

import numpy as np

from shardwise import system
from shardwise.backends.cpu.weight_layout import cache_bytes_per_token, padded, vector_bytes
from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.backends.kv_cache import ITEMS, KVCache
from shardwise.tensors.dtypes import STORAGE, Array


class CpuCache(KVCache):
    def __init__(self, blocks: int, kv_heads: int, head_dim: int, dtype: str) -> None:
        super().__init__(blocks, kv_heads, head_dim, dtype)
        self.block_bytes = BLOCK_TOKENS * cache_bytes_per_token(kv_heads, head_dim, dtype)
        # Small pages, so that only the blocks in use take memory.
        self.memory = np.frombuffer(system.private_memory(blocks * self.block_bytes, huge_pages=False), np.uint8)
        self._lay_out()

    def _join_heads(self, count: int) -> None:
        self._lay_out()

    def _lay_out(self) -> None:
        blocks, kv_heads, head_dim, dtype = self.blocks, self.kv_heads, self.head_dim, self.dtype
        half_bytes, width = BLOCK_TOKENS * cache_bytes_per_token(1, head_dim, dtype) // 2, padded(head_dim)
        used = self.memory[: blocks * self.block_bytes].reshape(blocks, self.block_bytes)[
            :, : kv_heads * 2 * half_bytes
        ]
        halves = used.reshape(blocks, kv_heads, 2, half_bytes)
        items, scales = np.split(halves, [BLOCK_TOKENS * width * ITEMS[dtype].itemsize], -1)
        keys, values = np.moveaxis(items.view(ITEMS[dtype]), 2, 0)
        # Views of the memory, each [blocks, tokens, ...] as in `Cached`.
        self._keys = keys.reshape(blocks, kv_heads, width, BLOCK_TOKENS).transpose(0, 3, 1, 2)[..., :head_dim]
        self._values = values.reshape(blocks, kv_heads, BLOCK_TOKENS, width).swapaxes(1, 2)[..., :head_dim]
        self._scales = None if dtype in STORAGE else scales.view(np.float32).transpose(0, 3, 2, 1)

    def _read(self, blocks: Array) -> Cached:
        shape = (len(blocks) * BLOCK_TOKENS, 2, *self._keys.shape[2:])
        items = np.stack([self._keys[blocks], self._values[blocks]], 2).reshape(shape)
        return Cached(items, None if self._scales is None else self._scales[blocks].reshape(shape[:3]))

    def _write(self, blocks: Array, cached: Cached) -> None:
        targets, sources = (self._keys, self._values, self._scales), (*cached.items.swapaxes(0, 1), cached.scales)
        for target, source in zip(targets, sources, strict=True):
            if target is not None and source is not None:
                target[blocks] = source.reshape(len(blocks), *target.shape[1:])


class CpuVectors(KVCache):
    """One vector for each token (see `CachedVectors` in csrc/kernels.h)."""

    def __init__(self, blocks: int, width: int, dtype: str) -> None:
        super().__init__(blocks, 1, width, dtype, vectors=1)
        size = blocks * BLOCK_TOKENS * vector_bytes(width, dtype)
        self.memory = np.frombuffer(system.private_memory(size, huge_pages=False), np.uint8)
        by_block = self.memory[:size].reshape(blocks, -1)
        items, scales = np.split(by_block, [BLOCK_TOKENS * padded(width) * ITEMS[dtype].itemsize], 1)
        self._items = items.view(ITEMS[dtype]).reshape(blocks, BLOCK_TOKENS, -1)[..., :width]
        self._scales = None if dtype in STORAGE else scales.view(np.float32)

    def _read(self, blocks: Array) -> Cached:
        scales = None if self._scales is None else self._scales[blocks].reshape(-1, 1, 1)
        return Cached(self._items[blocks].reshape(-1, 1, 1, self.head_dim), scales)

    def _write(self, blocks: Array, cached: Cached) -> None:
        for target, source in zip((self._items, self._scales), cached, strict=True):
            if target is not None and source is not None:
                target[blocks] = source.reshape(len(blocks), *target.shape[1:])
