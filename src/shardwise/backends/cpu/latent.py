"""Lowers latent attention and its indexer to calls of a native program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise import native
from shardwise.backends.cpu.value import Value
from shardwise.backends.interface import Cache, Indexer, LatentAttention, Rotary


@dataclass(frozen=True)
class LatentLowering:
    spread: int
    call: Callable[..., Value]  # takes the name of a method of the program, its arguments, and `out`
    angles_of: Callable[[Rotary], Value]

    def attend(
        self, attention: LatentAttention, queries: Value, latent: Value, key: Value, selection: Value | None = None
    ) -> Value:
        heads, own = attention.attending(self.spread)
        packed, at = _packed(attention, attention.caches, heads, attention.scale), native.module().HeadColumns
        width, dim, value_dim = latent.width, latent.width + key.width, attention.value_dim
        absorbed, mixed, log_masses = Value(heads * dim), Value(heads * width), Value(self.spread * heads)
        angles = self.angles_of(attention.rotary)
        self.call("store_latent", queries, latent, key, angles, packed, own.start, len(own), out=absorbed)
        plain = at(0, attention.plain_dim + key.width)
        self.call("project_heads", queries, plain, attention.absorb, len(own), at(own.start * dim, dim), out=absorbed)
        if self.spread > 1:
            self.call("reduce", out=absorbed)
        self.call("attend_latent", absorbed, selection, packed, log_masses, out=mixed)
        if self.spread > 1:
            self.call("weigh_kept", self.call("reduce", out=log_masses), attention.rank, [], out=mixed)
            self.call("reduce", out=mixed)
        wanted, out = at(own.start * width, width), Value(len(own) * value_dim)
        return self.call("project_heads", mixed, wanted, attention.expand, len(own), at(0, value_dim), out=out)

    def select(self, indexer: Indexer, queries: Value, key: Value, weights: Value) -> Value:
        packed, angles = _packed(indexer, [indexer.cache], weights.width, 1.0), self.angles_of(indexer.rotary)
        best, selection = Value(self.spread * indexer.chosen), Value(indexer.chosen)
        self.call("select_kept", queries, key, weights, angles, packed, best, out=selection)
        if self.spread > 1:
            self.call("keep_best", self.call("reduce", out=best), indexer.rank, out=selection)
        return selection


def _packed(layer: LatentAttention | Indexer, caches: Sequence[Cache], heads: int, scale: float) -> Any:
    module = native.module()
    vectors = [module.CachedVectors(each.memory, each.head_dim, module.DType[each.dtype]) for each in caches]
    return module.LatentAttention(vectors, layer.table, layer.rank, heads, scale, layer.rotary.interleaved)
