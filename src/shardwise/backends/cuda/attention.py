"""One layer's attention: its cache, its tables on the device, and its launches."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.batch import Batch, tile_tokens
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import attention as kernels
from shardwise.backends.cuda.kernels import rotary as rotary_kernels
from shardwise.backends.cuda.splits import ENDLESS, Launch
from shardwise.backends.head_shares import share_of
from shardwise.backends.interface import Attention, Cached, Norm, Rotary
from shardwise.backends.reference.attention_merge import all_heads, merged
from shardwise.backends.reference.cache import TorchCache
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.tensors.dtypes import Array

_MOST_GROUP_HEADS = 16
_PROMPT_UNIT = 1024  # keys. For fewer, a tile's partial results would cost more than splitting saves.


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


class _Turns(NamedTuple):
    frequencies: Tensor  # [short and long sequences, rotated dimensions]
    axes: Tensor  # of each of those; -1 for the token's position
    scale: float
    short_length: int


class Rotation(NamedTuple):
    turns: _Turns | None
    pairs: int
    is_interleaved: bool

    @staticmethod
    def of(gpu: CudaDevice, rotary: Rotary) -> "Rotation":
        if not (pairs := len(rotary.frequencies)):
            return Rotation(None, 0, False)
        pair_of = np.arange(pairs).repeat(2) if rotary.interleaved else np.tile(np.arange(pairs), 2)
        frequencies = np.array([rotary.frequencies, rotary.long_frequencies or rotary.frequencies], np.float32)
        axes = np.array(rotary.axes or [-1] * pairs, np.int32)
        tables = gpu.tensor(frequencies[:, pair_of]), gpu.tensor(axes[pair_of])
        return Rotation(_Turns(*tables, float(rotary.scale), rotary.short_length), pairs, rotary.interleaved)


class _Results(NamedTuple):
    mixed: Tensor  # [tokens, heads * head_dim]
    log_masses: Tensor | None  # [tokens, heads], if the cache is split by position


class _Tiling(NamedTuple):
    tokens: int
    heads: int
    keys: int
    warps: int
    stages: int


class PagedAttention:
    def __init__(self, gpu: CudaDevice, attention: Attention) -> None:
        self._gpu, self._attention = gpu, attention
        self._cache: Pages = attention.cache.pages
        self._heads, self._dim = attention.group_starts[-1], attention.head_dim
        self._kv_heads, self._table = attention.new_kv_heads, attention.table
        self._rank = attention.share.rank if attention.share else 0
        self._padded_dim = max(16, power_of_two(self._dim))
        kind = "dense" if self._cache.scales is None else attention.cache.dtype
        self._layout = kind, self._cache.items.shape[-1], self._dim, self._padded_dim
        turns, *pairing = Rotation.of(gpu, attention.rotary)
        norms = (attention.query_norm, attention.key_norm, attention.value_norm)
        # The arguments of `rotate_and_store`, from `kv_heads` to INTERLEAVED.
        self._rotating: tuple[Any, ...] = (
            *(self._kv_heads, turns, *(norm and NormWeights.of(gpu, norm) for norm in norms), attention.query_scaling),
            *(*(norm and norm.centered for norm in norms), *pairing),
        )
        self._slopes = gpu.tensor(np.array(attention.slopes, np.float32)) if any(attention.slopes) else None
        self._sinks = gpu.tensor(np.array(attention.sinks, np.float32)) if attention.sinks else None
        self._own_sinks = None if attention.share else self._sinks  # or they count when the ranks merge their results
        self._group_heads = min(_MOST_GROUP_HEADS, power_of_two(int(np.diff(attention.group_starts).max(initial=1))))
        self._groups = {size: gpu.tensor(_groups(attention.group_starts, size)) for size in (1, self._group_heads)}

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
        heads, kv_heads = self._heads, self._kv_heads
        if len(qkv) == 1 and kv_heads:  # with more tokens, one may need the keys of another
            self._attend(qkv, out, batch, batch.singles, 1, stores=True)
            return out.mixed
        if not kv_heads and batch.wanted is not None:
            # Our kernels read the tables without waiting, and PyTorch may just have made these. Its copy does wait.
            qkv = qkv.clone()
        queries, each = qkv.new_empty(len(qkv), heads * self._dim), 8
        rotary_kernels.rotate_and_store[len(qkv), pieces_of(heads, each) + pieces_of(kv_heads, each)](
            *(qkv, queries, self._cache, batch.tokens[self._table], heads, *self._rotating),
            *(self._rank, batch.spread, *self._layout, each),
            num_warps=max(1, min(4, self._padded_dim // 64)),
        )
        if len(batch.tiles):
            self._attend(queries, out, batch, batch.tiles, tile_tokens(batch.sparsity))
        if len(batch.singles):
            self._attend(queries, out, batch, batch.singles, 1)
        return out.mixed

    def _tiling(self, dtype: torch.dtype, longest: int) -> _Tiling:
        """For tiles of up to `longest` tokens, within the registers and the shared memory of the smaller GPUs."""
        vector_bytes, capability = self._padded_dim * max(2, self._cache.items.itemsize), self._gpu.capability
        if not self._gpu.has_tensor_cores_for(dtype) or self._padded_dim > 256:
            tokens, keys, warps = 16, 16, 4
        elif vector_bytes <= 256:
            tokens, keys, warps = 128 if vector_bytes <= 128 else 64, 64, 4
        elif vector_bytes > 512:
            tokens, keys, warps = 32, 16, 4
        else:
            tokens, keys, warps = (128, 32, 8) if capability == 90 or longest == 1 else (64, 16, 4)
        if longest == 1:
            return _Tiling(1, self._group_heads, keys, 4, 2 if self._cache.scales is None else 3)
        tokens = min(tokens, max(16, power_of_two(longest)))
        return _Tiling(tokens, 1, keys, warps if tokens == 128 else 4, 3 if capability in (80, 90) else 2)

    def _spare(self, tiles: int, programs: int, tiling: _Tiling) -> int:
        """For `tiles` tiles of `programs` programs each. A few cannot fill the GPU, and many may be very unequal."""
        if tiling.tokens == 1:
            return (4 if tiles < 64 else 8) * self._gpu.processors // programs
        at_once = 8 // tiling.warps * self._gpu.processors
        return 2 * at_once // programs if tiles * programs < at_once else 0

    def _attend(
        self, queries: Tensor, out: _Results, batch: Batch, tiles: Tensor, longest: int, stores: bool = False
    ) -> None:
        gpu, attention, tokens, heads = self._gpu, self._attention, batch.tokens[self._table], self._heads
        tiling, sparsity, is_single = self._tiling(queries.dtype, longest), batch.sparsity, longest == 1
        groups, runs = self._groups[tiling.heads], pieces_of(longest, tiling.tokens)
        filled = len(tiles) // 2 if is_single else pieces_of(len(queries), longest)  # the table may be padded
        spare = self._spare(filled, len(groups) * runs, tiling)
        # One sequence is quickest in the smallest parts. Several already keep more of the GPU busy.
        unit = (tiling.keys * min(4, filled) if is_single else _PROMPT_UNIT) * batch.spread
        shape = longest, heads, self._dim
        launch = Launch.of(gpu, tiles, tokens.positions, spare, shape, unit, attention.window or ENDLESS)
        soft_cap = float(attention.soft_cap) if attention.soft_cap else None
        forks = batch.forks[self._table] if is_single else None
        pattern = (sparsity.global_blocks * sparsity.block_size, sparsity.span_count) if sparsity else (None, 0)
        image_ends = batch.image_ends if attention.two_way else None
        kernels.attend[len(groups), runs, launch.programs](
            *(queries, *out, *launch, self._cache, tokens, groups, self._slopes, self._own_sinks),
            *(float(attention.scale), soft_cap, attention.window or None, image_ends, forks, batch.spans, *pattern),
            *(attention.is_window_aligned, heads, *(self._rotating if stores else [None] * len(self._rotating))),
            *(self._rank, batch.spread, *self._layout, *tiling[:3], stores),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        launch.merge(gpu, *out, self._own_sinks, heads)


def _groups(starts: tuple[int, ...], size: int) -> Array:
    """(KV head, first head, count) for runs of up to `size` heads."""
    runs = [
        (kv_head, first, min(size, stop - first))
        for kv_head, (start, stop) in enumerate(pairwise(starts))
        for first in range(start, stop, size)
    ]
    return np.array(runs, np.int32)
