"""Attention with grouped KV heads, split by heads."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from shardwise.backends.cache_spec import CacheSpec
from shardwise.backends.cpu.weight_layout import cache_bytes_per_token
from shardwise.backends.interface import (
    Activation,
    Attention,
    GroupNorm,
    HeadShare,
    Operations,
    Projection,
    QueryScaling,
    Rotary,
    Rows,
)
from shardwise.combinations import LayerFeature
from shardwise.errors import ShardwiseError, check_integer
from shardwise.models.layers.group_norm import load_group_norm, split_group_norm
from shardwise.models.layers.head_groups import group_starts, groups_of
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
    gates: int = 0  # the columns of `qkv` that come before the queries
    norm: GroupNorm | None = None  # of all the queries, and of all the keys
    values: range | None = None  # the columns that serve as values too, if there are none of their own

    def mix(self, ops: Operations, x: Rows) -> Rows:
        qkv = ops.linears(x, self.qkv)
        if self.gates:
            width = sum(each.matrix.outputs for each in self.qkv)
            gates, qkv = ops.columns(qkv, range(self.gates)), ops.columns(qkv, range(self.gates, width))
        if self.values:
            qkv = ops.join(qkv, ops.columns(qkv, self.values))
        if self.norm:
            qkv = ops.group_norm(qkv, self.norm)
        mixed = ops.attend(qkv, self.attention)  # [tokens, own heads * head_dim]
        return ops.multiply(mixed, gates, Activation("sigmoid")) if self.gates else mixed


class SharedCache(NamedTuple):
    """An earlier layer, with the same heads and window, whose keys and values a layer reads."""

    layer: int
    output: LinearSpec  # its inputs tell which heads each rank has there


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
    chunk: int | None = None  # in place of a window: a token sees only those with the same position // chunk
    two_way: bool = False  # the tokens of an image all see each other
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    norms_span_heads: bool = False  # the queries' and the keys' are over all the heads, rather than over each
    query_scaling: QueryScaling | None = None
    gated: bool = False  # `qkv[0]` has a gate after each head's query, whose sigmoid multiplies the head's result
    sinks: str | None = None  # the tensor with one more score for each head's softmax
    keys_as_values: bool = False  # as they are projected, so `qkv` has two
    shared_cache: SharedCache | None = None  # `qkv` then has only the queries

    def check(self) -> None:
        for size in ("heads", "kv_heads", "head_dim"):
            check_integer(f"The config's {size} size", getattr(self, size), 1)
        if self.window is not None:
            check_integer("The config's sliding_window", self.window, 1)
        if self.chunk is not None:
            check_integer("The config's attention_chunk_size", self.chunk, 1)
        if self.query_scaling:
            check_integer("The config's period for scaling queries", self.query_scaling.period, 1)
        if self.heads % self.kv_heads:
            raise ShardwiseError(f"The config's {self.heads} heads are not a multiple of its {self.kv_heads} KV heads.")
        if (rotated := 2 * len(self.rotary.frequencies)) > self.head_dim:
            raise ShardwiseError(f"The config's rotary dimension {rotated} exceeds its head size {self.head_dim}.")

    def split(self, splitter: Splitter) -> list[Shard]:
        """A rank's rows, joined in order, are always any gates, its queries, its keys, and then its values."""
        heads, dim, inputs = self._deal_heads(splitter), self.head_dim, self.inputs or splitter.hidden
        width, kv_width = self.heads * dim, self.kv_heads * dim

        def fused_rows(run: range) -> Ranges:
            if self.fused_by_head:
                return tuple(scaled(range(1), dim, (3 * head + part) * dim) for part in range(3) for head in run)
            kv_heads = self._read_by(run)
            return scaled(run, dim), scaled(kv_heads, dim, width), scaled(kv_heads, dim, width + kv_width)

        def query_rows(run: range) -> Ranges:
            if self.gated:
                return tuple(scaled(range(1), dim, (2 * head + part) * dim) for part in (1, 0) for head in run)
            return (scaled(run, dim),)

        kv_heads = list(map(self._read_by, heads))
        if self.norms_span_heads:
            for (norm, size), runs in zip(self._spanning_norms, (heads, kv_heads), strict=True):
                split_group_norm(splitter, norm, size, [scaled(run, dim) for run in runs])
        splitter.replicate_norms(dim, *self._head_norms)
        splitter.replicate(self.sinks, self.heads)
        splitter.split_inputs(self.output, (splitter.hidden, width), indices_of(heads, dim))
        if len(self.qkv) == 1 and not self.shared_cache:
            splitter.split_outputs(self.qkv[0], (width + 2 * kv_width, inputs), tuple(map(fused_rows, heads)))
        else:
            splitter.split_outputs(self.qkv[0], ((1 + self.gated) * width, inputs), tuple(map(query_rows, heads)))
            for linear in self.qkv[1:]:
                splitter.split_outputs(linear, (kv_width, inputs), indices_of(kv_heads, dim))
        return [{"heads": run} for run in heads]

    def load(self, loader: WeightLoader, shard: Shard, layer: int) -> SelfAttention:
        qkv = tuple(map(Projection, loader.fused_matrices(self.qkv)))
        own, heads, share = shard["heads"], self._attending(shard, loader.capacity.spread), None
        if loader.capacity.spread > 1:
            given = range(-(-own.start // self._group), -(-own.stop // self._group))  # whose first reader is here
            share = HeadShare(loader.rank, own, self._read_by(own), given)
        held = loader.caches[self.shared_cache.layer if self.shared_cache else layer]
        sinks = loader.vector(self.sinks).tolist() if self.sinks else []
        query_norm, key_norm, value_norm = (loader.norm(each) if each else None for each in self._head_norms)
        attention = Attention(
            cache=held.cache,
            table=held.table,
            head_dim=self.head_dim,
            group_starts=group_starts(heads, self._group),
            slopes=self.slopes[heads.start : heads.stop] or (0.0,) * len(heads),
            scale=self.head_dim**-0.5 if self.scale is None else self.scale,
            rotary=self.rotary,
            soft_cap=self.soft_cap,
            window=self.cache.window,
            is_window_aligned=bool(self.chunk),
            two_way=self.two_way,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            query_scaling=self.query_scaling,
            sinks=tuple(sinks[heads.start : heads.stop]),
            stores=not self.shared_cache,
            share=share,
        )
        width = len(own) * self.head_dim
        return SelfAttention(
            qkv=qkv,
            attention=attention,
            output=Projection(loader.matrix(self.output)),
            gates=width * self.gated,
            norm=load_group_norm(loader, *self._spanning_norms) if self.norms_span_heads else None,
            values=range(width, width + len(self._read_by(own)) * self.head_dim) if self.keys_as_values else None,
        )

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return (*self.qkv, self.output)

    @property
    def needs(self) -> Set[LayerFeature]:
        return self._variations.keys()

    def with_biases(self, biases: Collection[str]) -> Self:
        return replace(self, qkv=with_biases(biases, *self.qkv), output=with_biases(biases, self.output)[0])

    def identity(self) -> dict[str, Any]:
        r, is_weightless = self.rotary, self.key_norm and not self.key_norm.weight  # so the weights cannot tell
        return {
            "heads": [self.heads, self.kv_heads, self.head_dim],
            "positions": [*self.slopes],
            "rotary embedding": [[*r.frequencies], r.scale, r.interleaved, [*r.long_frequencies], r.short_length],
            "windows": self.cache.window,
            "attention scores": [self.scale, self.soft_cap],
            **self._variations,
            **({"query and key norms": True} if is_weightless else {}),
        }

    @property
    def cache(self) -> CacheSpec:
        """A chunk lies within a window of its size."""
        return CacheSpec(self.chunk or self.window)

    @property
    def cache_shape(self) -> CacheShape | None:
        return None if self.shared_cache else CacheShape(self.kv_heads, self.head_dim)

    @property
    def depends_on(self) -> int | None:
        return self.shared_cache.layer if self.shared_cache else None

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
        copies = 1 + (self.gated or self.keys_as_values or self.norms_span_heads)
        return 3 * copies * len(self._attending(shard, sizing.spread)) * self.head_dim

    def gathered_floats(self, shard: Shard, tokens: int, scores: int) -> int:
        """Keys and values, and two copies of the scores."""
        return 2 * len(self._read_by(shard["heads"])) * (tokens * self.head_dim + scores * self._group)

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        positions = step.tokens * min(step.visible, self.cache.window or step.visible) / sizing.spread
        heads = max(len(self._attending(each, sizing.spread)) for each in shards)
        cached = max(self.cache_bytes(each, sizing) for each in shards)
        return Work(positions * cached, positions * 4 * heads * self.head_dim)

    def all_reduces(self, sizing: Sizing) -> list[int]:
        """With a cache split by position: the queries, keys and values; the heads' masses; their results."""
        width = self.heads * self.head_dim
        widths = [width + 2 * self.kv_heads * self.head_dim, sizing.spread * self.heads, width]
        return widths * (sizing.spread > 1) + [2] * self.norms_span_heads

    @property
    def _variations(self) -> dict[Any, Any]:
        """Those that it has, with their settings."""
        variations: dict[LayerFeature, Any] = {
            "attention sinks": bool(self.sinks),
            "chunked attention": self.chunk,
            "gated attention": self.gated,
            "keys as values": self.keys_as_values,
            "norms over all heads": self.norms_span_heads,
            "queries scaled by position": self.query_scaling and [*self.query_scaling],
            "shared caches": self.shared_cache and [self.shared_cache.layer],
            "value norms": bool(self.value_norm),
        }
        return {name: setting for name, setting in variations.items() if setting}

    @property
    def _head_norms(self) -> tuple[NormSpec | None, ...]:
        return *((None, None) if self.norms_span_heads else (self.query_norm, self.key_norm)), self.value_norm

    @property
    def _spanning_norms(self) -> list[tuple[NormSpec, int]]:
        assert self.query_norm and self.key_norm
        return [(self.query_norm, self.heads * self.head_dim), (self.key_norm, self.kv_heads * self.head_dim)]

    @property
    def _group(self) -> int:
        return self.heads // self.kv_heads

    def _deal_heads(self, splitter: Splitter) -> list[range]:
        if not self.shared_cache:
            return splitter.deal("heads", self.heads)
        columns = splitter.tensors[self.shared_cache.output.weight].splits[1]
        return [range(run.start // self.head_dim, run.stop // self.head_dim) for [run] in columns]

    def _read_by(self, heads: range) -> range:
        """The KV heads of these query heads."""
        return groups_of(heads, self._group)

    def _attending(self, shard: Shard, spread: int) -> range:
        """With a cache split by position, every rank attends with all the heads."""
        return range(self.heads) if spread > 1 else shard["heads"]
