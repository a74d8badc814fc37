"""One layer's keys and values, by slot."""

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.interface import BLOCK_TOKENS, Cached, Capacity
from shardwise.backends.kv_cache import ITEMS, KVCache
from shardwise.backends.reference.workspace import cast
from shardwise.tensors.dtypes import Array
from shardwise.tensors.torch_arrays import to_array

_EIGHT_BITS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


class TorchCache(KVCache):
    """`items` and `scales` have the axes of `Cached`, whichever way they lie in memory. Widened, a head has parts."""

    def __init__(
        self, capacity: Capacity, kv_heads: int, head_dim: int, dtype: str, device: torch.device, vectors: int = 2
    ) -> None:
        super().__init__(capacity.cache_blocks, kv_heads, head_dim, dtype, vectors)
        self._device, self._starts_as_zeros = device, capacity.starts_as_zeros
        self._dtype: torch.dtype
        self._dtype, self._largest = _EIGHT_BITS.get(dtype) or (getattr(torch, dtype), 0)
        shape, stored = (self.blocks * BLOCK_TOKENS, vectors, kv_heads), torch.uint8 if self._largest else self._dtype
        self.items = self._allocate(*shape, head_dim, dtype=stored)  # as bytes, since torch cannot index float8
        self.scales = self._allocate(*shape, dtype=torch.float32) if self._largest else None

    def store(self, slots: Tensor, vectors: Tensor) -> None:
        """`vectors` is [slots, keys and values, KV heads, head_dim]."""
        place = slots, slice(None), slice(vectors.shape[2])
        if self.scales is not None:
            self.scales[place] = scales = vectors.abs().amax(-1).float() / self._largest
            vectors = vectors * torch.where(scales > 1e-30, 1 / scales, 0)[..., None]
            vectors = (vectors if self._dtype.is_floating_point else vectors.round()).to(self._dtype).view(torch.uint8)
        vectors = cast(vectors, self.items.dtype)
        self.items[place] = vectors if self.items.dim() == 4 else vectors.unflatten(3, self.items.shape[3:])

    def copy_block(self, source: int, target: int) -> None:
        for each in (self.items,) if self.scales is None else (self.items, self.scales):
            blocks = each.unflatten(0, (-1, BLOCK_TOKENS))
            blocks[target] = blocks[source]

    def gather(self, slots: Tensor, kv_heads: int, dtype: torch.dtype) -> Tensor:
        """From slots [chunks, keys] to [keys and values, chunks, KV heads, keys, head_dim]."""
        flat, items = slots.view(-1), self.items if kv_heads == self.kv_heads else self.items[:, :, :kv_heads]
        vectors = items.index_select(0, flat).view(*slots.shape, self.vector_count, kv_heads, self.head_dim)
        if self.scales is not None:
            scales = self.scales[slots, :, :kv_heads, None]
            vectors = vectors.view(self._dtype).to(dtype).mul_(scales)
        return cast(vectors, dtype).permute(2, 0, 3, 1, 4)

    def _join_heads(self, count: int) -> None:
        """A head uses the scale of its first part."""
        used = self.kv_heads * count
        self.items = self.items[:, :, :used].unflatten(2, (self.kv_heads, count))
        self.scales = None if self.scales is None else self.scales[:, :, :used:count]

    def _allocate(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return (torch.zeros if self._starts_as_zeros else torch.empty)(shape, dtype=dtype, device=self._device)

    def _read(self, blocks: Array) -> Cached:
        slots = self._slots(blocks)
        scales = None if self.scales is None else to_array(self.scales[slots])
        return Cached(to_array(self.items[slots].flatten(3)).view(ITEMS[self.dtype]), scales)

    @torch.inference_mode()
    def _write(self, blocks: Array, cached: Cached) -> None:
        for target, source in zip((self.items, self.scales), cached, strict=True):
            if target is not None and source is not None:
                values = torch.from_numpy(source.copy()).view(target.dtype).view(len(source), *target.shape[1:])
                target[self._slots(blocks)] = values.to(self._device)

    def _slots(self, blocks: Array) -> Tensor:
        return torch.from_numpy((blocks[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()).to(self._device)
