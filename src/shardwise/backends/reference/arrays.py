"""The blocks of a cache that is made of tensors, as NumPy arrays."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cache_checks import ITEMS, block_indices, check_layout
from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.tensors.torch_arrays import to_array


def read_cached(items: Tensor, scales: Tensor | None, dtype: str, blocks: Sequence[int]) -> Cached:
    """`items` and `scales` have the axes of `Cached`, with every slot of the cache."""
    slots = _slots(items, blocks)
    return Cached(to_array(items[slots]).view(ITEMS[dtype]), None if scales is None else to_array(scales[slots]))


@torch.inference_mode()
def write_cached(items: Tensor, scales: Tensor | None, dtype: str, blocks: Sequence[int], cached: Cached) -> None:
    check_layout(cached, len(blocks), items.shape[2], items.shape[3], dtype)
    slots = _slots(items, blocks)
    for target, source in zip((items, scales), cached, strict=True):
        if target is not None and source is not None:
            target[slots] = torch.from_numpy(source.copy()).view(target.dtype).to(target.device)


def _slots(items: Tensor, blocks: Sequence[int]) -> Tensor:
    firsts = block_indices(blocks, len(items) // BLOCK_TOKENS)[:, None] * BLOCK_TOKENS
    return torch.from_numpy((firsts + np.arange(BLOCK_TOKENS)).ravel()).to(items.device)
