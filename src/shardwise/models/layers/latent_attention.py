"""Multi-head latent attention. A token keeps one latent and one rotated key, which serve all the heads.

A head's keys and values are never made. Its query takes in the key half of `up` instead, so that it scores the
latents themselves, and the value half is applied to their weighted sum.
"""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Self

from shardwise.backends.cpu.weight_layout import vector_bytes
from shardwise.backends.interface import LatentAttention, Norm, Operations, Projection, Rotary, Rows
from shardwise.backends.kv_cache import LatentCache
from shardwise.checkpoint.latent_halves import names_of_halves
from shardwise.combinations import LayerFeature
from shardwise.errors import ShardwiseError, check_integer
from shardwise.models.layers.indexer import IndexerSpec, Selector
from shardwise.models.layers.interface import CacheShape, DecodeStep, MixerSpec, Shard, Sizing, Work
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import Handover, WeightLoader
from shardwise.models.weight_specs import LinearSpec, NormSpec, with_biases


@dataclass(frozen=True)
class LatentMixer:
    down: tuple[Projection, ...]  # side by side: any compressed queries, the latent, the key, and any indexer's
    inputs: range | None  # those of `down` that this rank has, if ranks split them
    query_columns: range
    latent_columns: range
    key_columns: range
    query_norm: Norm | None
    query: Projection
    latent_norm: Norm
    selector: Selector | None
    selection: Handover | None  # which its selector fills, or an earlier layer's has
    attention: LatentAttention
    output: Projection

    def mix(self, ops: Operations, x: Rows) -> Rows:
        own = x if self.inputs is None else ops.columns(x, self.inputs)
        down = ops.linears(own, self.down)
        down = down if self.inputs is None else ops.reduce(down)
        if self.query_norm:
            x = ops.norm(ops.columns(down, self.query_columns), self.query_norm)
        if self.selector and self.selection:
            self.selection.rows = self.selector.select(ops, x, down)
        latent = ops.norm(ops.columns(down, self.latent_columns), self.latent_norm)
        key, selection = ops.columns(down, self.key_columns), self.selection.rows if self.selection else None
        return ops.attend_latent(ops.linear(x, self.query), latent, key, self.attention, selection)


@dataclass(frozen=True)
class QueryCompression:
    rank: int
    down: LinearSpec
    norm: NormSpec


@dataclass(frozen=True)
class LatentAttentionSpec(MixerSpec):
    heads: int
    latent_dim: int
    plain_dim: int  # of a head's query and key, before their rotated dimensions
    rotated_dim: int
    value_dim: int
    compression: QueryCompression | None
    query: LinearSpec
    down: LinearSpec  # to the latent, then the rotated key
    latent_norm: NormSpec
    up: LinearSpec  # from the latent to each head's plain key, then its value
    output: LinearSpec
    rotary: Rotary
    scale: float
    indexer: IndexerSpec | None = None  # with one, a token attends only to those that it selects
    selection_of: int | None = None  # an earlier layer, whose indexer selects for this one too
    most_seen: int | None = None  # the size of either selection, for estimates

    def check(self) -> None:
        sizes = {"number of heads": self.heads, "kv_lora_rank": self.latent_dim, "v_head_dim": self.value_dim}
        sizes |= {"qk_nope_head_dim": self.plain_dim, "qk_rope_head_dim": self.rotated_dim}
        for name, size in (sizes | ({"q_lora_rank": self.compression.rank} if self.compression else {})).items():
            check_integer(f"The config's {name}", size, 1)
        if self.rotated_dim % 2:
            raise ShardwiseError(f"The config's qk_rope_head_dim must be even, not {self.rotated_dim}.")
        if self.indexer:
            self.indexer.check()

    def split(self, splitter: Splitter) -> list[Shard]:
        """Every rank needs all the results of the down-projections. Only the queries' is worth an all-reduce."""
        heads, hidden = splitter.deal("heads", self.heads), splitter.hidden
        by_unit: dict[str, Sequence[range]] = {"heads": heads}
        hidden_runs = splitter.deal_inner(hidden, "inputs")
        if self.compression and splitter.ranks > 1:
            by_unit["inputs"] = hidden_runs
        for linear, outputs in self._down.items():
            if self.compression:
                splitter.split_inputs(linear, (outputs, hidden), indices_of(hidden_runs))
            else:
                splitter.replicate(linear.weight, outputs, hidden)
                splitter.replicate(linear.bias, outputs)
        if self.compression:
            splitter.replicate_norms(self._query_rank, self.compression.norm)
        if self.indexer:
            by_unit["index inputs"] = self.indexer.split(splitter, self._query_rank)
        splitter.replicate_norms(self.latent_dim, self.latent_norm)
        for linear, dim, inputs in (
            (self.query, self.plain_dim + self.rotated_dim, self._query_rank or hidden),
            (self._halves[0], self.latent_dim, self.plain_dim),
            (self._halves[1], self.value_dim, self.latent_dim),
        ):
            splitter.split_outputs(linear, (self.heads * dim, inputs), indices_of(heads, dim))
        splitter.split_inputs(self.output, (hidden, self.heads * self.value_dim), indices_of(heads, self.value_dim))
        return [{unit: runs[rank] for unit, runs in by_unit.items()} for rank in range(splitter.ranks)]

    def load(self, loader: WeightLoader, shard: Shard, layer: int) -> LatentMixer:
        held, own, selector = loader.caches[layer], shard["heads"], None
        assert isinstance(held.cache, LatentCache)
        latents, keys, *index_keys = held.cache.parts
        latent = range(self._query_rank, self._query_rank + self.latent_dim)
        key = range(latent.stop, latent.stop + self.rotated_dim)
        down = loader.fused_matrices(self._own_down)
        if self.indexer:
            down += loader.fused_matrices(list(self.indexer.down))
            selector = self.indexer.load(loader, shard["index inputs"], key.stop, index_keys[0], layer)
            loader.handovers[layer] = Handover()
        attention = LatentAttention(
            caches=(latents, keys),
            table=held.table,
            rank=held.turn,
            heads=self.heads,
            own=own,
            plain_dim=self.plain_dim,
            value_dim=self.value_dim,
            absorb=loader.matrix(self._halves[0]),
            expand=loader.matrix(self._halves[1]),
            rotary=self.rotary,
            scale=self.scale,
        )
        return LatentMixer(
            down=tuple(map(Projection, down)),
            inputs=shard.get("inputs"),
            query_columns=range(self._query_rank),
            latent_columns=latent,
            key_columns=key,
            query_norm=loader.norm(self.compression.norm) if self.compression else None,
            query=Projection(loader.matrix(self.query)),
            latent_norm=loader.norm(self.latent_norm),
            selector=selector,
            selection=loader.handovers.get(layer) if self.selection_of is None else loader.handovers[self.selection_of],
            attention=attention,
            output=Projection(loader.matrix(self.output)),
        )

    @property
    def linears(self) -> Sequence[LinearSpec]:
        indexer = (self.indexer.query, self.indexer.key) if self.indexer else ()
        return (*self._own_down, self.query, *self._halves, self.output, *indexer)

    def with_biases(self, biases: Collection[str]) -> Self:
        *compressing, down = with_biases(biases, *self._own_down)
        [query], [output] = with_biases(biases, self.query), with_biases(biases, self.output)
        compression = self.compression and replace(self.compression, down=compressing[0])
        return replace(self, compression=compression, down=down, query=query, output=output)

    @property
    def needs(self) -> Set[LayerFeature]:
        return {"latent attention"}

    def identity(self) -> dict[str, Any]:
        r = self.rotary
        return {
            "heads": [self.heads, self.plain_dim, self.rotated_dim, self.value_dim],
            "rotary embedding": [[*r.frequencies], r.scale, r.interleaved],
            "attention scores": [self.scale],
            "indexers": self.indexer.identity() if self.indexer else self.selection_of,
        }

    @property
    def cache_shape(self) -> CacheShape:
        index_key = (("index_key", self.indexer.head_dim),) if self.indexer else ()
        parts = (("latent", self.latent_dim), ("key", self.rotated_dim), *index_key)
        return CacheShape(1, max(width for _, width in parts), parts)

    @property
    def depends_on(self) -> int | None:
        return self.selection_of

    def cached_heads(self, shard: Shard, spread: int) -> range:
        return range(1)

    def cache_bytes(self, shard: Shard, sizing: Sizing) -> int:
        return sum(vector_bytes(width, sizing.kv_dtype) for width in self.cache_shape.widths.values())

    @property
    def most_ranks(self) -> int:
        return self.heads

    @property
    def summary(self) -> str:
        return f"{self.heads} heads over a latent of {self.latent_dim}"

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return {"Heads": len(shard["heads"])}

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        own = len(shard["heads"]) * (self.plain_dim + self.rotated_dim + self.value_dim) + 3 * sum(self._down.values())
        if indexer := self.indexer:
            own += 2 * indexer.heads * indexer.head_dim + (2 + sizing.spread) * indexer.chosen
        return own + self._attending(shard, sizing) * (2 * self.latent_dim + self.rotated_dim)

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        cached, heads = step.tokens * step.visible / sizing.spread, max(self._attending(s, sizing) for s in shards)
        seen = cached * min(1, (self.most_seen or step.visible) / step.visible)
        size = vector_bytes(self.latent_dim, sizing.kv_dtype) + vector_bytes(self.rotated_dim, sizing.kv_dtype)
        read, flops = seen * size, seen * 2 * heads * (2 * self.latent_dim + self.rotated_dim)
        if indexer := self.indexer:
            read += cached * vector_bytes(indexer.head_dim, sizing.kv_dtype)
            flops += cached * 2 * indexer.heads * indexer.head_dim
        return Work(read, flops)

    def all_reduces(self, sizing: Sizing) -> list[int]:
        """The down-projections; an indexer's queries. With a cache split by position also: the ranks' best scores;
        the heads' queries; their masses; their results."""
        widths = [sum(self._down.values())] if self.compression else []
        if self.indexer:
            widths += [self.indexer.heads * self.indexer.head_dim]
            widths += [sizing.spread * self.indexer.chosen] * (sizing.spread > 1)
        by_head = (self.latent_dim + self.rotated_dim, sizing.spread, self.latent_dim) if sizing.spread > 1 else ()
        return widths + [self.heads * each for each in by_head]

    @property
    def _query_rank(self) -> int:
        return self.compression.rank if self.compression else 0

    @property
    def _halves(self) -> tuple[LinearSpec, ...]:
        """Of `up`: each head's keys transposed, and its values."""
        return tuple(map(LinearSpec, names_of_halves(self.up.weight)))

    @property
    def _own_down(self) -> tuple[LinearSpec, ...]:
        return (self.compression.down, self.down) if self.compression else (self.down,)

    @property
    def _down(self) -> dict[LinearSpec, int]:
        """With their outputs."""
        queries = {self.compression.down: self.compression.rank} if self.compression else {}
        return queries | {self.down: self.latent_dim + self.rotated_dim} | (self.indexer.down if self.indexer else {})

    def _attending(self, shard: Shard, sizing: Sizing) -> int:
        """With a cache split by position, every rank attends with all the heads."""
        return self.heads if sizing.spread > 1 else len(shard["heads"])
