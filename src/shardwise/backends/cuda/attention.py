"""One layer's attention: its cache, its tables on the device, and its launches."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.batch import Batch, tile_tokens
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import attention as kernels
from shardwise.backends.head_shares import share_of
from shardwise.backends.interface import Attention, Cached, Norm, Rotary
from shardwise.backends.reference.attention_merge import all_heads, merged
from shardwise.backends.reference.cache import TorchCache
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.tensors.dtypes import Array

MOST_SPLITS = 32
_GROUP_HEADS = 16  # the fewest rows that tl.dot takes


class Pages(NamedTuple):
    items: Tensor  # [KV heads, keys and values, slots, head_dim], or widened, [..., parts, their width]
    scales: Tensor | None  # of each vector, if the items are 8-bit codes
    slots: int


class CudaCache(TorchCache):
    """The kernels keep each head's keys together, and int8 with 128 for zero."""

    @property
    def pages(self) -> Pages:
        scales = None if self.scales is None else self.scales.transpose(0, 2)
        return Pages(self.items.transpose(0, 2), scales, len(self.items))

    def _allocate(self, *shape: int, dtype: torch.dtype) -> Tensor:
        slots, halves, kv_heads, *rest = shape
        return super()._allocate(kv_heads, halves, slots, *rest, dtype=dtype).transpose(0, 2)

    def _read(self, blocks: Array) -> Cached:
        return self._with_other_zero(super()._read(blocks))

    def _write(self, blocks: Array, cached: Cached) -> None:
        super()._write(blocks, self._with_other_zero(cached))

    def _with_other_zero(self, cached: Cached) -> Cached:
        return cached._replace(items=cached.items ^ np.int8(-128)) if self.dtype == "int8" else cached


class NormWeights(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float

    @staticmethod
    def of(gpu: CudaDevice, norm: Norm) -> "NormWeights":
        weight, bias = (None if each is None else gpu.tensor(each) for each in (norm.weight, norm.bias))
        return NormWeights(weight, bias, float(norm.epsilon))


class _Rotation(NamedTuple):
    partners: Tensor  # of each dimension; itself, if it is not rotated
    frequencies: Tensor  # [short and long sequences, head_dim]
    axes: Tensor  # of each dimension; -1 for the token's position
    scale: float
    short_length: int


class Partial(NamedTuple):
    """By token, head and part of the context."""

    peaks: Tensor
    masses: Tensor
    mixed: Tensor


class _Results(NamedTuple):
    mixed: Tensor  # [tokens, heads * head_dim]
    log_masses: Tensor | None  # [tokens, heads], if the cache is split by position


class PagedAttention:
    def __init__(self, gpu: CudaDevice, attention: Attention) -> None:
        self._gpu, self._attention = gpu, attention
        self._cache: Pages = attention.cache.pages
        self._kind = "dense" if self._cache.scales is None else attention.cache.dtype
        self._heads, self._dim = attention.group_starts[-1], attention.head_dim
        self._kv_heads, self._table, self._part = attention.new_kv_heads, attention.table, self._cache.items.shape[-1]
        self._rank = attention.share.rank if attention.share else 0
        self._padded_dim = max(16, power_of_two(self._dim))
        self._rotation = rotation_of(gpu, attention.rotary, self._dim)
        norms = (attention.query_norm, attention.key_norm, attention.value_norm)
        self._norms = [norm and NormWeights.of(gpu, norm) for norm in norms]
        self._centered = [norm and norm.centered for norm in norms]
        self._slopes = gpu.tensor(np.array(attention.slopes, np.float32)) if any(attention.slopes) else None
        self._sinks = gpu.tensor(np.array(attention.sinks, np.float32)) if attention.sinks else None
        self._own_sinks = None if attention.share else self._sinks  # or they count when the ranks merge their results
        self._groups = {size: gpu.tensor(_groups(attention.group_starts, size)) for size in (1, _GROUP_HEADS)}

    def __call__(self, qkv: Tensor, batch: Batch, communicator: Communicator) -> Tensor:
        attention, shape = self._attention, (len(qkv), self._heads * self._dim)
        share = share_of(attention, batch.spread)
        if not len(qkv):  # so it has only queries, which are as wide as their results
            return qkv
        if not share:
            return self._attend_kept(qkv, batch, _Results(qkv.new_empty(shape), None)) if self._heads else qkv
        log_masses = self._gpu.empty(batch.spread, len(qkv), self._heads).zero_()
        whole = all_heads(qkv, attention, share, communicator.all_reduce)
        mixed = self._attend_kept(whole, batch, _Results(self._gpu.empty(*shape), log_masses[share.rank]))
        mixed = merged(mixed, log_masses, self._sinks, attention, share, communicator.all_reduce)
        return mixed.to(qkv.dtype).contiguous()

    def _attend_kept(self, qkv: Tensor, batch: Batch, out: _Results) -> Tensor:
        gpu, heads, kv_heads, dims = self._gpu, self._heads, self._kv_heads, (self._dim, self._padded_dim)
        queries = qkv.new_empty(len(qkv), heads * self._dim)
        kernels.rotate_and_store[len(qkv), pieces_of(heads, 8) + pieces_of(kv_heads, 8)](
            *(qkv, queries, self._cache, batch.tokens[self._table], self._rotation, *self._norms),
            *(self._attention.query_scaling, heads, kv_heads, *self._centered),
            *(self._rank, batch.spread, self._kind, self._part, *dims, 8),
        )
        tokens, keys = self._tile(qkv.dtype)
        if len(batch.tiles):
            longest = tile_tokens(batch.sparsity)
            tokens = min(tokens, max(16, power_of_two(longest)))
            self._attend(queries, out, None, batch, batch.tiles, pieces_of(longest, tokens), (tokens, 1, keys))
        if singles := len(batch.singles) // 2:
            # A few sequences cannot fill the GPU, so their contexts are split.
            splits = min(MOST_SPLITS, pieces_of(2 * gpu.processors, singles * len(self._groups[_GROUP_HEADS])))
            parts = singles * heads * splits
            partial = Partial(gpu.empty(parts), gpu.empty(parts), gpu.empty(parts, self._dim)) if splits > 1 else None
            self._attend(queries, out, partial, batch, batch.singles, splits, (1, _GROUP_HEADS, keys))
            if partial:
                sizes = (heads, splits, *dims, MOST_SPLITS)
                kernels.merge[heads, singles](partial, *out, self._own_sinks, batch.singles, *sizes)
        return out.mixed

    def _tile(self, dtype: torch.dtype) -> tuple[int, int]:
        """Tokens and keys at a time, within the shared memory of the smaller GPUs."""
        if not self._gpu.has_tensor_cores_for(dtype) or self._padded_dim > 256:
            return 16, 16
        vector_bytes = self._padded_dim * max(2, self._cache.items.itemsize)
        return (128, 64) if vector_bytes <= 256 else (64, 32) if vector_bytes <= 512 else (32, 16)

    def _attend(
        self,
        queries: Tensor,
        out: _Results,
        partial: Partial | None,
        batch: Batch,
        tiles: Tensor,
        parts: int,
        tile: tuple[int, int, int],
    ) -> None:
        attention, groups, tokens = self._attention, self._groups[tile[1]], batch.tokens[self._table]
        soft_cap = float(attention.soft_cap) if attention.soft_cap else None
        sparsity, forks = batch.sparsity, batch.forks[self._table] if tile[0] == 1 else None
        pattern = (sparsity.global_blocks * sparsity.block_size, sparsity.span_count) if sparsity else (None, 0)
        image_ends = batch.image_ends if attention.two_way else None
        kernels.attend[len(groups), len(tiles) // 2, parts](
            *(queries, *out, partial, self._cache, tokens, tiles, groups, self._slopes, self._own_sinks, self._heads),
            *(parts, float(attention.scale), soft_cap, attention.window or None, image_ends, forks, batch.spans),
            *(*pattern, attention.is_window_aligned, self._rank, batch.spread, self._kind, self._part),
            *(self._dim, self._padded_dim, *tile),
            num_warps=8 if tile[0] == 128 else 4,
            num_stages=3 if self._gpu.capability in (80, 90) else 2,
        )


def _groups(starts: tuple[int, ...], size: int) -> Array:
    """(KV head, first head, count) for runs of up to `size` heads."""
    runs = [
        (kv_head, first, min(size, stop - first))
        for kv_head, (start, stop) in enumerate(pairwise(starts))
        for first in range(start, stop, size)
    ]
    return np.array(runs, np.int32)


def rotation_of(gpu: CudaDevice, rotary: Rotary, dim: int) -> _Rotation | None:
    if not (pairs := len(rotary.frequencies)):
        return None
    first, second = (
        np.arange(2 * pairs).reshape(pairs, 2).T if rotary.interleaved else np.arange(2 * pairs).reshape(2, -1)
    )
    partners, frequencies = np.arange(dim, dtype=np.int32), np.zeros((2, dim), np.float32)
    partners[first], partners[second] = second, first
    frequencies[:, first] = frequencies[:, second] = [rotary.frequencies, rotary.long_frequencies or rotary.frequencies]
    axes = np.zeros(dim, np.int32)
    axes[first] = axes[second] = rotary.axes or -1
    tables = (gpu.tensor(partners), gpu.tensor(frequencies), gpu.tensor(axes))
    return _Rotation(*tables, float(rotary.scale), rotary.short_length)
