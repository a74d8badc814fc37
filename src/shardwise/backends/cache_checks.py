"""Checking the arguments of `read_cache` and `write_cache`, which indexing would wrap, broadcast or convert."""

from collections.abc import Sequence

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.tensors.dtypes import STORAGE, Array

ITEMS = STORAGE | {"int8": np.dtype(np.int8), "fp8": np.dtype(np.uint8)}


def block_indices(blocks: Sequence[int], cache_blocks: int) -> Array:
    indices = np.array(blocks, np.int64)
    if ((indices < 0) | (indices >= cache_blocks)).any():
        raise ValueError(f"a block lies outside the cache's {cache_blocks}")
    return indices


def check_layout(cached: Cached, blocks: int, kv_heads: int, head_dim: int, dtype: str) -> None:
    shape = (blocks * BLOCK_TOKENS, 2, kv_heads)
    wanted = [((*shape, head_dim), ITEMS[dtype]), None if dtype in STORAGE else (shape, STORAGE["float32"])]
    given = [None if part is None else (part.shape, part.dtype) for part in cached]
    if given != wanted:
        raise ValueError(f"the cache takes items and scales of {wanted}, not {given}")
