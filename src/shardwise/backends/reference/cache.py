"""One layer's keys and values, by slot."""

import torch
from torch import Tensor

from shardwise.backends.interface import BLOCK_TOKENS

_EIGHT_BITS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


class TorchCache:
    def __init__(self, slots: int, kv_heads: int, head_dim: int, dtype: str, device: torch.device) -> None:
        self._dtype: torch.dtype
        self._dtype, self._largest = _EIGHT_BITS.get(dtype) or (getattr(torch, dtype), 0)
        stored = torch.int8 if self._largest else self._dtype  # torch cannot index float8
        self._items = torch.empty(slots, 2, kv_heads, head_dim, dtype=stored, device=device)
        self._scales = torch.empty(slots, 2, kv_heads, 1, device=device) if self._largest else None

    def clear(self) -> None:
        self._items.zero_()
        if self._scales is not None:
            self._scales.zero_()

    def store(self, slots: Tensor, vectors: Tensor) -> None:
        """`vectors` is [slots, keys and values, KV heads, head_dim]."""
        if self._scales is not None:
            self._scales[slots] = scales = vectors.abs().amax(-1, keepdim=True) / self._largest
            vectors = vectors * torch.where(scales > 1e-30, 1 / scales, 0)
        rounded = vectors if self._dtype.is_floating_point else vectors.round()
        self._items[slots] = rounded.to(self._dtype).view(self._items.dtype)

    def copy_block(self, source: int, target: int) -> None:
        for each in (self._items,) if self._scales is None else (self._items, self._scales):
            blocks = each.unflatten(0, (-1, BLOCK_TOKENS))
            blocks[target] = blocks[source]

    def read(self, slots: Tensor, kv_head: int) -> Tensor:
        """float32 [slots, keys and values, head_dim]."""
        vectors = self._items[slots, :, kv_head].view(self._dtype).float()
        return vectors if self._scales is None else vectors * self._scales[slots, :, kv_head]
