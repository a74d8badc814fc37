"""Attention with grouped KV heads, split by heads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

from shardwise.backends.cache_spec import CacheSpec
from shardwise.backends.cpu.weight_layout import cache_bytes_per_token
from shardwise.backends.interface import Attention, HeadShare, Operations, Projection, Rotary, Rows
from shardwise.errors import ShardwiseError, check_integer
from shardwise.models.layers.interface import CacheShape, DecodeStep, MixerSpec, Shard, Sizing, Work
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, NormSpec, with_biases
from shardwise.sharding.ranges import Ranges, scaled


@dataclass(frozen=True)
class SelfAttention:
    qkv: tuple[Projection, ...]  # one, unless they are quantized in different ways
    attention: Attention
    output: Projection

    def mix(self, ops: Operations, x: Rows) -> Rows:
        qkv = reduce(ops.join, [ops.linear(x, each) for each in self.qkv])
        return ops.attend(qkv, self.attention)  # [tokens, own heads * head_dim]


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    heads: int
    kv_heads: int
    head_dim: int
    qkv: tuple[LinearSpec, ...]  # three, or one that holds all the queries, then keys, then values
    output: LinearSpec
    fused_by_head: bool = False  # the one holds each head's query, key and value together instead
    inputs: int | None = None  # their width, where it is not the hidden size
    scale: float | None = None  # None for 1 / sqrt(head_dim)
    soft_cap: float | None = None
    rotary: Rotary = Rotary()  # noqa: RUF009
    slopes: tuple[float, ...] = ()  # ALiBi, by head
    window: int | None = None
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None

    def check(self) -> None:
        for size in ("heads", "kv_heads", "head_dim"):
            check_integer(f"The config's {size} size", getattr(self, size), 1)
        if self.window is not None:
            check_integer("The config's sliding_window", self.window, 1)
        if self.heads % self.kv_heads:
            raise ShardwiseError(f"The config's {self.heads} heads are not a multiple of its {self.kv_heads} KV heads.")
        if (rotated := 2 * len(self.rotary.frequencies)) > self.head_dim:
            raise ShardwiseError(f"The config's rotary dimension {rotated} exceeds its head size {self.head_dim}.")

    def split(self, splitter: Splitter) -> list[Shard]:
        """A rank's rows, joined in order, are always its queries, then its keys, then its values."""
        heads, dim, inputs = splitter.deal("heads", self.heads), self.head_dim, self.inputs or splitter.hidden
        width, kv_width = self.heads * dim, self.kv_heads * dim

        def fused_rows(run: range) -> Ranges:
            if self.fused_by_head:
                return tuple(scaled(range(1), dim, (3 * head + part) * dim) for part in range(3) for head in run)
            kv_heads = self._read_by(run)
            return scaled(run, dim), scaled(kv_heads, dim, width), scaled(kv_heads, dim, width + kv_width)

        splitter.replicate_norms(dim, self.query_norm, self.key_norm)
        splitter.split_inputs(self.output, (splitter.hidden, width), indices_of(heads, dim))
        if len(self.qkv) == 1:
            splitter.split_outputs(self.qkv[0], (width + 2 * kv_width, inputs), tuple(map(fused_rows, heads)))
        else:
            splitter.split_outputs(self.qkv[0], (width, inputs), indices_of(heads, dim))
            for linear in self.qkv[1:]:
                splitter.split_outputs(linear, (kv_width, inputs), indices_of(list(map(self._read_by, heads)), dim))
        return [{"heads": run} for run in heads]

    def load(self, loader: WeightLoader, shard: Shard, layer: int) -> SelfAttention:
        qkv = tuple(map(Projection, loader.fused_matrices(self.qkv)))
        own, heads, share = shard["heads"], self._attending(shard, loader.capacity.spread), None
        if loader.capacity.spread > 1:
            given = range(-(-own.start // self._group), -(-own.stop // self._group))  # whose first reader is here
            share = HeadShare(loader.rank, own, self._read_by(own), given)
        held = loader.caches[layer]
        attention = Attention(
            cache=held.cache,
            table=held.table,
            head_dim=self.head_dim,
            group_starts=(*(max(0, kv_head * self._group - heads.start) for kv_head in held.kv_heads), len(heads)),
            slopes=self.slopes[heads.start : heads.stop] or (0.0,) * len(heads),
            scale=self.head_dim**-0.5 if self.scale is None else self.scale,
            rotary=self.rotary,
            soft_cap=self.soft_cap,
            window=self.window,
            query_norm=loader.norm(self.query_norm) if self.query_norm else None,
            key_norm=loader.norm(self.key_norm) if self.key_norm else None,
            share=share,
        )
        return SelfAttention(qkv, attention, Projection(loader.matrix(self.output)))

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return (*self.qkv, self.output)

    def with_biases(self, biases: Collection[str]) -> Self:
        return replace(self, qkv=with_biases(biases, *self.qkv), output=with_biases(biases, self.output)[0])

    def identity(self) -> dict[str, Any]:
        r = self.rotary
        return {
            "heads": [self.heads, self.kv_heads, self.head_dim],
            "positions": [*self.slopes],
            "rotary embedding": [[*r.frequencies], r.scale, r.interleaved, [*r.long_frequencies], r.short_length],
            "windows": self.window,
            "attention scores": [self.scale, self.soft_cap],
        }

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.window)

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.kv_heads, self.head_dim)

    def cached_heads(self, shard: Shard, spread: int) -> range:
        return self._read_by(self._attending(shard, spread))

    def cache_bytes(self, shard: Shard, sizing: Sizing) -> int:
        return cache_bytes_per_token(len(self.cached_heads(shard, sizing.spread)), self.head_dim, sizing.kv_dtype)

    @property
    def short_length(self) -> int:
        return self.rotary.short_length

    @property
    def most_ranks(self) -> int:
        return self.heads

    @property
    def summary(self) -> str:
        return f"{self.heads} heads, {self.kv_heads} KV heads"

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return {"Heads": len(shard["heads"]), "KV\nheads": len(self.cached_heads(shard, sizing.spread))}

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        return 3 * len(self._attending(shard, sizing.spread)) * self.head_dim

    def gathered_floats(self, shard: Shard, tokens: int, scores: int) -> int:
        """Keys and values, and two copies of the scores."""
        return 2 * len(self._read_by(shard["heads"])) * (tokens * self.head_dim + scores * self._group)

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        positions = step.tokens * min(step.visible, self.window or step.visible) / sizing.spread
        heads = max(len(self._attending(each, sizing.spread)) for each in shards)
        cached = max(self.cache_bytes(each, sizing) for each in shards)
        return Work(positions * cached, positions * 4 * heads * self.head_dim)

    def all_reduces(self, sizing: Sizing) -> list[int]:
        """With a cache split by position: the queries, keys and values; the heads' masses; their results."""
        width = self.heads * self.head_dim
        widths = [width + 2 * self.kv_heads * self.head_dim, sizing.spread * self.heads, width]
        return widths if sizing.spread > 1 else []

    @property
    def _group(self) -> int:
        return self.heads // self.kv_heads

    def _read_by(self, heads: range) -> range:
        """The KV heads of these query heads. One at the edge of a run is on both ranks."""
        return range(heads.start // self._group, (heads.stop - 1) // self._group + 1) if heads else range(0)

    def _attending(self, shard: Shard, spread: int) -> range:
        """With a cache split by position, every rank attends with all the heads."""
        return range(self.heads) if spread > 1 else shard["heads"]
