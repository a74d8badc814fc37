"""One layer's keys and values, as the kernels lay them out (see `CacheHead` in csrc/kernels.h)."""

from collections.abc import Sequence

import numpy as np

from shardwise import system
from shardwise.backends.cache_checks import ITEMS, block_indices, check_layout
from shardwise.backends.cpu.weight_layout import cache_bytes_per_token, padded
from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.tensors.dtypes import STORAGE


class PagedCache:
    def __init__(self, blocks: int, kv_heads: int, head_dim: int, dtype: str) -> None:
        half_bytes, width = BLOCK_TOKENS * cache_bytes_per_token(1, head_dim, dtype) // 2, padded(head_dim)
        size = blocks * kv_heads * 2 * half_bytes
        # Small pages, so that only the blocks in use take memory.
        self.memory = np.frombuffer(system.private_memory(size, huge_pages=False), np.uint8)
        self.dtype, self.kv_heads = dtype, kv_heads
        halves = self.memory[:size].reshape(blocks, kv_heads, 2, half_bytes)
        items, scales = np.split(halves, [BLOCK_TOKENS * width * ITEMS[dtype].itemsize], -1)
        keys, values = np.moveaxis(items.view(ITEMS[dtype]), 2, 0)
        # Views of the memory, each [blocks, tokens, ...] as in `Cached`.
        self._keys = keys.reshape(blocks, kv_heads, width, BLOCK_TOKENS).transpose(0, 3, 1, 2)[..., :head_dim]
        self._values = values.reshape(blocks, kv_heads, BLOCK_TOKENS, width).swapaxes(1, 2)[..., :head_dim]
        self._scales = None if dtype in STORAGE else scales.view(np.float32).transpose(0, 3, 2, 1)

    def read(self, blocks: Sequence[int]) -> Cached:
        chosen = block_indices(blocks, len(self._keys))
        shape = (len(chosen) * BLOCK_TOKENS, 2, *self._keys.shape[2:])
        items = np.stack([self._keys[chosen], self._values[chosen]], 2).reshape(shape)
        return Cached(items, None if self._scales is None else self._scales[chosen].reshape(shape[:3]))

    def write(self, blocks: Sequence[int], cached: Cached) -> None:
        chosen, (kv_heads, head_dim) = block_indices(blocks, len(self._keys)), self._keys.shape[2:]
        check_layout(cached, len(chosen), kv_heads, head_dim, self.dtype)
        targets, sources = (self._keys, self._values, self._scales), (*cached.items.swapaxes(0, 1), cached.scales)
        for target, source in zip(targets, sources, strict=True):
            if target is not None and source is not None:
                target[chosen] = source.reshape(len(chosen), *target.shape[1:])
