"""The indexer of sparse attention: a small attention of its own, whose scores select the tokens that a layer sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwise.backends.interface import Cache, Indexer, Norm, Operations, Projection, Rotary, Rows
from shardwise.errors import ShardwiseError, check_integer
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, NormSpec


@dataclass(frozen=True)
class Selector:
    query: Projection  # of this rank's `inputs` among the compressed queries
    inputs: range
    key_columns: range  # among the layer's down-projections
    weight_columns: range
    key_norm: Norm
    indexer: Indexer

    def select(self, ops: Operations, compressed_queries: Rows, down: Rows) -> Rows:
        queries = ops.reduce(ops.linear(ops.columns(compressed_queries, self.inputs), self.query))
        key = ops.norm(ops.columns(down, self.key_columns), self.key_norm)
        return ops.select(queries, key, ops.columns(down, self.weight_columns), self.indexer)


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_dim: int
    chosen: int  # tokens
    query: LinearSpec
    key: LinearSpec
    weights: LinearSpec  # of the heads
    key_norm: NormSpec
    rotary: Rotary

    def check(self) -> None:
        for name, size in {"n_heads": self.heads, "head_dim": self.head_dim, "topk": self.chosen}.items():
            check_integer(f"The config's index_{name}", size, 1)
        if (rotated := 2 * len(self.rotary.frequencies)) > self.head_dim:
            raise ShardwiseError(f"The config's rotary dimension {rotated} exceeds its index_head_dim {self.head_dim}.")

    @property
    def down(self) -> dict[LinearSpec, int]:
        """The linears that read the layer's input, with their outputs."""
        return {self.key: self.head_dim, self.weights: self.heads}

    def split(self, splitter: Splitter, query_rank: int) -> Sequence[range]:
        """Every rank needs all the heads, so each takes some of the compressed queries. Returns those."""
        inputs = splitter.deal_inner(query_rank, "index inputs")
        splitter.split_inputs(self.query, (self.heads * self.head_dim, query_rank), indices_of(inputs))
        splitter.replicate_norms(self.head_dim, self.key_norm)
        return inputs

    def load(self, loader: WeightLoader, inputs: range, first_column: int, cache: Cache, layer: int) -> Selector:
        held, keys = loader.caches[layer], range(first_column, first_column + self.head_dim)
        return Selector(
            query=Projection(loader.matrix(self.query)),
            inputs=inputs,
            key_columns=keys,
            weight_columns=range(keys.stop, keys.stop + self.heads),
            key_norm=loader.norm(self.key_norm),
            indexer=Indexer(cache, held.table, held.turn, self.rotary, self.chosen, loader.capacity.context),
        )

    def identity(self) -> list[Any]:
        return [self.heads, self.head_dim, self.chosen, self.rotary.interleaved, self.key_norm.epsilon]
