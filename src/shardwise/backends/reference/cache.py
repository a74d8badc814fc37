"""One layer's keys and values, by slot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.backends.reference.arrays import read_cached, write_cached

_EIGHT_BITS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


class TorchCache:
    def __init__(self, slots: int, kv_heads: int, head_dim: int, dtype: str, device: torch.device) -> None:
        self._dtype_name = dtype
        self._dtype: torch.dtype
        self._dtype, self._largest = _EIGHT_BITS.get(dtype) or (getattr(torch, dtype), 0)
        stored = torch.int8 if self._largest else self._dtype  # torch cannot index float8
        self._items = torch.empty(slots, 2, kv_heads, head_dim, dtype=stored, device=device)
        self._scales = torch.empty(slots, 2, kv_heads, device=device) if self._largest else None

    def clear(self) -> None:
        self._items.zero_()
        if self._scales is not None:
            self._scales.zero_()

    def store(self, slots: Tensor, vectors: Tensor) -> None:
        """`vectors` is [slots, keys and values, KV heads, head_dim]."""
        place = slots, slice(None), slice(vectors.shape[2])
        if self._scales is not None:
            self._scales[place] = scales = vectors.abs().amax(-1) / self._largest
            vectors = vectors * torch.where(scales > 1e-30, 1 / scales, 0)[..., None]
        rounded = vectors if self._dtype.is_floating_point else vectors.round()
        self._items[place] = rounded.to(self._dtype).view(self._items.dtype)

    def copy_block(self, source: int, target: int) -> None:
        for each in (self._items,) if self._scales is None else (self._items, self._scales):
            blocks = each.unflatten(0, (-1, BLOCK_TOKENS))
            blocks[target] = blocks[source]

    def read(self, slots: Tensor, kv_head: int) -> Tensor:
        """float32 [slots, keys and values, head_dim]."""
        vectors = self._items[slots, :, kv_head].view(self._dtype).float()
        return vectors if self._scales is None else vectors * self._scales[slots, :, kv_head, None]

    def read_blocks(self, blocks: Sequence[int]) -> Cached:
        return read_cached(self._items, self._scales, self._dtype_name, blocks)

    def write_blocks(self, blocks: Sequence[int], cached: Cached) -> None:
        write_cached(self._items, self._scales, self._dtype_name, blocks, cached)
