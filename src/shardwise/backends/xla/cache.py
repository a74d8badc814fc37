"""One layer's keys and values. A program is given them to keep, and returns them changed in place."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from shardwise.backends.interface import BLOCK_TOKENS, Cached
from shardwise.backends.kv_cache import ITEMS, KVCache
from shardwise.backends.xla.devices import RANKS, Devices
from shardwise.tensors.dtypes import Array

_EIGHT_BITS = {"int8": (jnp.int8, 127), "fp8": (jnp.float8_e4m3fn, 448)}


class Pages(NamedTuple):
    """On one device, with the keys of each KV head and then their values. Each ends with a block for padding.

    Narrow items are stored as integers, or XLA on a CPU would widen the whole cache for each change.
    """

    items: jax.Array  # [2 * KV heads * blocks, BLOCK_TOKENS, head_dim]
    scales: jax.Array | None  # the same, with 1 for head_dim

    def stored(self, slots: jax.Array, vectors: jax.Array, dtype: str) -> "Pages":
        """`vectors` is float32 [2 * KV heads, tokens, head_dim]."""
        kind, largest = _EIGHT_BITS.get(dtype, (dtype, 0))
        rows = (self._firsts(len(vectors))[:, None] * BLOCK_TOKENS + slots).ravel()

        def with_rows(pages: jax.Array, values: jax.Array) -> jax.Array:
            flat = pages.reshape(-1, pages.shape[-1])
            return flat.at[rows].set(values.reshape(len(rows), -1), mode="promise_in_bounds").reshape(pages.shape)

        scales = None
        if self.scales is not None:
            own = jnp.abs(vectors).max(-1, keepdims=True) / largest
            vectors, scales = vectors * jnp.where(own > 1e-30, 1 / own, 0), with_rows(self.scales, own)
        rounded = (jnp.round(vectors) if dtype == "int8" else vectors).astype(kind)
        return Pages(with_rows(self.items, jax.lax.bitcast_convert_type(rounded, self.items.dtype)), scales)

    def read(self, blocks: jax.Array, kv_heads: int, dtype: str) -> list[jax.Array]:
        """Keys and values, each float32 [KV heads, sequences, context, head_dim]."""
        found = []
        for firsts in self._firsts(2 * kv_heads).reshape(2, kv_heads, 1, 1):
            items, scales = (
                each if each is None else each.at[firsts + blocks].get(mode="promise_in_bounds") for each in self
            )
            assert items is not None
            vectors = jax.lax.bitcast_convert_type(items, _EIGHT_BITS.get(dtype, [dtype])[0]).astype(jnp.float32)
            vectors = vectors if scales is None else vectors * scales
            found.append(vectors.reshape(kv_heads, len(blocks), -1, items.shape[-1]))
        return found

    def copied(self, source: jax.Array, target: jax.Array, kv_heads: int) -> "Pages":
        firsts = self._firsts(2 * kv_heads)
        copied: Pages = jax.tree.map(lambda each: each.at[firsts + target].set(each[firsts + source]), self)
        return copied

    def _firsts(self, count: int) -> Array:
        return np.arange(count, dtype=np.int32) * (len(self.items) // count)


class Cache:
    def __init__(self, devices: Devices, kv_heads: int, head_dim: int, dtype: str, blocks: int) -> None:
        """`kv_heads` is the most that a device has."""
        self._devices, self.kv_heads, self._dtype, self._spare = devices, kv_heads, dtype, blocks
        self._stored = np.uint16 if dtype == "float16" else ITEMS[dtype]

        def zeros(width: int, kind: object) -> jax.Array:
            shape = 2 * kv_heads * (blocks + 1), BLOCK_TOKENS, width
            return devices.joined(np.zeros(shape, kind) for _ in devices.each)

        self.pages = Pages(zeros(head_dim, self._stored), zeros(1, np.float32) if dtype in _EIGHT_BITS else None)

    def read(self, rank: int, kv_heads: int, blocks: Array) -> Cached:
        def by_token(pages: jax.Array) -> Array:
            found = np.array(self._devices.part_of(pages, rank)[self._indices(kv_heads, blocks)])
            return np.ascontiguousarray(found.reshape(2, kv_heads, -1, pages.shape[-1]).transpose(2, 0, 1, 3))

        items, scales = self.pages
        return Cached(by_token(items).view(ITEMS[self._dtype]), None if scales is None else by_token(scales)[..., 0])

    def write(self, rank: int, blocks: Array, cached: Cached) -> None:
        own = self._indices(cached.items.shape[2], blocks)
        others = np.full_like(own, self._spare)
        indices = self._devices.joined(own if each == rank else others for each in range(len(self._devices)))
        given: Any = cached.items.view(self._stored), None if cached.scales is None else cached.scales[..., None]
        values = jax.tree.map(
            lambda each: each.transpose(1, 2, 0, 3).reshape(len(own), BLOCK_TOKENS, -1), Pages(*given)
        )
        self.pages = _written(self.pages, indices, values, self._devices.mesh)

    def _indices(self, kv_heads: int, blocks: Array) -> Array:
        heads = np.arange(2)[:, None] * self.kv_heads + np.arange(kv_heads)
        indices: Array = (heads[..., None] * (self._spare + 1) + blocks).ravel().astype(np.int32)
        return indices


class CacheShard(KVCache):
    """A rank's own heads."""

    held: Cache | None = None  # of all the devices, once a program has made it

    def __init__(self, rank: int, blocks: int, kv_heads: int, head_dim: int, dtype: str) -> None:
        super().__init__(blocks, kv_heads, head_dim, dtype)
        self._rank = rank

    def _read(self, blocks: Array) -> Cached:
        assert self.held
        return self.held.read(self._rank, self.kv_heads, blocks)

    def _write(self, blocks: Array, cached: Cached) -> None:
        assert self.held
        self.held.write(self._rank, blocks, cached)


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _written(pages: Pages, indices: jax.Array, values: Pages, mesh: jax.sharding.Mesh) -> Pages:
    def write(pages: Pages, indices: jax.Array, values: Pages) -> Pages:
        written: Pages = jax.tree.map(lambda each, new: each.at[indices].set(new), pages, values)
        return written

    split, whole = jax.P(RANKS), jax.P()
    return jax.shard_map(write, mesh=mesh, in_specs=(split, split, whole), out_specs=split)(pages, indices, values)
