"""The operations on one device. What differs between devices is data, so they all run the same program.

Each is jitted, so that like layers are traced once. Activations are float32.
"""

from dataclasses import dataclass, field

import jax
import numpy as np
from jax import numpy as jnp

from shardwise.backends.interface import Activation, Rotary
from shardwise.backends.xla.activations import FUNCTIONS
from shardwise.backends.xla.batch import Batch
from shardwise.backends.xla.cache import Pages
from shardwise.backends.xla.devices import STATIC
from shardwise.backends.xla.matrices import Matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Embed:
    table: Matrix
    bounds: jax.Array  # the first id or position that the device has, and the end
    by_position: bool = field(metadata=STATIC)
    scale: float = field(metadata=STATIC)

    @jax.jit
    def run(self, batch: Batch) -> jax.Array:
        indices, (first, stop) = batch.positions if self.by_position else batch.ids, self.bounds
        is_held = (first <= indices) & (indices < stop)
        return jnp.where(is_held[:, None], self.table.rows(indices - first) * self.scale, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    gate: Matrix | None
    activation: Activation | None = field(metadata=STATIC)

    @jax.jit
    def run(self, x: jax.Array) -> jax.Array:
        out = self.matrix.times(x)
        if self.activation is None:
            return out
        function, parameters = FUNCTIONS[self.activation.function], self.activation.parameters
        return function(out, *parameters) if self.gate is None else function(self.gate.times(x), *parameters) * out


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normalize:
    weight: jax.Array | None
    bias: jax.Array | None
    epsilon: float = field(metadata=STATIC)
    centered: bool = field(metadata=STATIC)

    @jax.jit
    def run(self, x: jax.Array) -> jax.Array:
        if self.centered:
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    up: Linear
    down: Linear
    chosen: int = field(metadata=STATIC)
    renormalize: bool = field(metadata=STATIC)

    @jax.jit
    def run(self, x: jax.Array, router_logits: jax.Array) -> jax.Array:
        """Shapes cannot follow the routes, so an expert runs on all the tokens. Few tokens read only their own."""
        tokens, experts = router_logits.shape
        left, choices = router_logits, []
        for _ in range(self.chosen):
            choices.append(left.argmax(-1))
            left = jnp.where(choices[-1][:, None] == np.arange(experts), -jnp.inf, left)
        is_chosen = (jnp.stack(choices, -1)[..., None] == np.arange(experts)).any(1)
        weights = jax.nn.softmax(jnp.where(is_chosen, router_logits, -jnp.inf) if self.renormalize else router_logits)
        turns, takers = jnp.arange(experts), is_chosen.T  # each turn's expert, and the tokens that take its result
        if tokens * self.chosen < experts:
            turns, takers = jnp.concatenate(choices), jnp.tile(jnp.eye(tokens, dtype=bool), (self.chosen, 1))

        def add_one(total: jax.Array, turn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            expert, takes = turn
            up, down, weight = jax.tree.map(
                lambda each: jax.lax.dynamic_index_in_dim(each, expert, keepdims=False), (self.up, self.down, weights.T)
            )
            return total + jnp.where(takes[:, None], down.run(up.run(x)) * weight[:, None], 0), None

        total: jax.Array = jax.lax.scan(add_one, jnp.zeros_like(x), (turns, takers))[0]
        return total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Attend:
    """Every device computes as many KV heads as any has, each with as many queries. The surplus are repeats."""

    queries: jax.Array  # [KV heads, group]: which head of the projection's result each is
    keys_and_values: jax.Array  # [2 * KV heads]: likewise
    slopes: jax.Array | None  # [KV heads, group]
    results: jax.Array  # by the device's own head: its place among the queries
    query_norm: Normalize | None
    key_norm: Normalize | None
    head_dim: int = field(metadata=STATIC)
    rotary: Rotary = field(metadata=STATIC)
    scale: float = field(metadata=STATIC)
    soft_cap: float | None = field(metadata=STATIC)
    window: int | None = field(metadata=STATIC)
    dtype: str = field(metadata=STATIC)  # of the cache

    @jax.jit
    def run(self, qkv: jax.Array, pages: Pages, batch: Batch) -> tuple[jax.Array, Pages]:
        (kv_heads, group), sequences = self.queries.shape, len(batch.blocks)
        heads = qkv.reshape(len(qkv), -1, self.head_dim).swapaxes(0, 1)  # [heads, tokens, head_dim]
        queries = self._rotate(_take(heads, self.queries.ravel()), self.query_norm, batch)
        keys, values = jnp.split(_take(heads, self.keys_and_values), 2)
        keys = self._rotate(keys, self.key_norm, batch)
        pages = pages.stored(batch.slots, jnp.concatenate([keys, values]), self.dtype)
        keys, values = pages.read(batch.blocks, kv_heads, self.dtype)
        queries = queries.reshape(kv_heads, group, sequences, -1, self.head_dim)
        scores = jnp.einsum("kgstd,kscd->ksgtc", queries, keys) * self.scale
        if self.soft_cap:
            scores = FUNCTIONS["soft_cap"](scores, self.soft_cap)
        distance, is_seen = self._seen(batch)
        if self.slopes is not None:
            scores -= self.slopes[:, None, :, None, None] * distance[:, None]
        shares = jax.nn.softmax(jnp.where(is_seen[:, None], scores, -1e38))
        values = jnp.where(is_seen.any(1)[..., None], values, 0)  # another sequence may have left a NaN there
        mixed = jnp.einsum("ksgtc,kscd->kgstd", shares, values).reshape(kv_heads * group, len(qkv), self.head_dim)
        return _take(mixed, self.results).swapaxes(0, 1).reshape(len(qkv), -1), pages

    def _seen(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Distances and a mask, each [sequences, tokens, context]."""
        sequences, keys = len(batch.keys), batch.keys[:, None]
        distance = batch.positions.reshape(sequences, -1, 1) - keys
        is_seen = (distance >= 0) & (distance < self.window) if self.window else distance >= 0
        if batch.spans.size:
            starts, stops = batch.spans.T.reshape(2, -1, *distance.shape[:2], 1)
            is_seen &= ((starts <= keys) & (keys < stops)).any(0)
        return distance, is_seen

    def _rotate(self, heads: jax.Array, norm: Normalize | None, batch: Batch) -> jax.Array:
        heads, rotary = heads if norm is None else norm.run(heads), self.rotary
        if not (pairs := len(rotary.frequencies)):
            return heads
        frequencies = jnp.array(rotary.frequencies)
        if rotary.long_frequencies:
            is_long = batch.lengths[:, None] > rotary.short_length
            frequencies = jnp.where(is_long, jnp.array(rotary.long_frequencies), frequencies)
        angles = batch.positions[:, None].astype(jnp.float32) * frequencies
        cos, sin = jnp.cos(angles) * rotary.scale, jnp.sin(angles) * rotary.scale
        axis, shape = (-1, (pairs, 2)) if rotary.interleaved else (-2, (2, pairs))
        first, second = jnp.unstack(heads[..., : 2 * pairs].reshape(*heads.shape[:2], *shape), axis=axis)
        turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis)
        return jnp.concatenate([turned.reshape(*heads.shape[:2], -1), heads[..., 2 * pairs :]], -1)


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(rows, indices, 0, mode="clip")
