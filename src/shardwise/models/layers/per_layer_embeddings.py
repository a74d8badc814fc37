"""Per-layer embeddings: a short vector for each token and layer, which a gate lets into the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardwise.backends.interface import NO_TOKEN, GroupNorm, Matrix, Norm, Operations, Projection, Rows
from shardwise.models.layers.group_norm import head_norm
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import ActivationSpec, LinearSpec, NormSpec
from shardwise.tensors.dtypes import convert

_MEAN = 0.5**0.5  # of each of the two parts of a vector


@dataclass(frozen=True)
class PerLayerEmbeddings:
    table: Matrix
    first: int  # the id of this rank's first row
    image_id: int | None  # whose row stands for NO_TOKEN, if this rank has it
    scale: float
    projection: Projection
    norm: GroupNorm

    def forward(self, ops: Operations, x: Rows) -> Rows:
        """From the first layer's input, [tokens, layers * width]."""
        rows = ops.embed(self.table, self.first, scale=self.scale)
        if self.image_id is not None:
            rows = ops.add(rows, ops.embed(self.table, self.first - self.image_id + NO_TOKEN, scale=self.scale))
        return ops.add(ops.reduce(rows), ops.group_norm(ops.linear(x, self.projection), self.norm))


@dataclass(frozen=True)
class PerLayerEmbeddingsSpec:
    """The table may be half of the model, so it is split by rows. The projection is small, and replicated."""

    table: str
    image_id: int  # whose row the tokens of an image take
    width: int  # for one layer
    layers: int
    projection: LinearSpec
    norm: NormSpec

    def split(self, splitter: Splitter, vocabulary: int, vocab_ranges: Sequence[range]) -> None:
        splitter.split_outputs(LinearSpec(self.table), (vocabulary, self.layers * self.width), indices_of(vocab_ranges))
        splitter.replicate(self.projection.weight, self.layers * self.width, splitter.hidden)
        splitter.replicate_norms(self.width, self.norm)

    def load(self, loader: WeightLoader, ids: range) -> PerLayerEmbeddings:
        projection, norm = loader.matrix(self.projection), head_norm(loader.norm(self.norm), self.layers, self.width)
        hidden = loader.planned[self.projection.weight].shape[1]
        return PerLayerEmbeddings(
            table=loader.table(self.table),
            first=ids.start,
            image_id=self.image_id if self.image_id in ids else None,
            scale=convert(convert(np.array([self.width**0.5]), loader.dtype), "float32").item() * _MEAN,
            projection=Projection(projection),
            # A larger epsilon is the same as dividing the projection by sqrt(hidden).
            norm=replace(norm, weight=norm.weight * _MEAN, epsilon=norm.epsilon * hidden),
        )


@dataclass(frozen=True)
class EmbeddingGate:
    width: int
    gate: Projection
    output: Projection
    norm: Norm

    def forward(self, ops: Operations, x: Rows, embedding: Rows) -> Rows:
        gated = ops.multiply(ops.linear(x, self.gate), embedding)
        return ops.add(x, ops.norm(ops.linear(gated, self.output), self.norm))


@dataclass(frozen=True)
class EmbeddingGateSpec:
    """At the end of a layer. It is replicated, since it has too few weights to pay for an all-reduce."""

    width: int
    activation: ActivationSpec
    gate: LinearSpec
    output: LinearSpec
    norm: NormSpec

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return self.gate, self.output

    def split(self, splitter: Splitter) -> None:
        for name, shape in self.activation.learned:
            splitter.replicate(name, *shape)
        splitter.replicate(self.gate.weight, self.width, splitter.hidden)
        splitter.replicate(self.output.weight, splitter.hidden, self.width)
        splitter.replicate_norms(splitter.hidden, self.norm)

    def load(self, loader: WeightLoader) -> EmbeddingGate:
        gate = Projection(loader.matrix(self.gate), None, loader.activation(self.activation))
        return EmbeddingGate(self.width, gate, Projection(loader.matrix(self.output)), loader.norm(self.norm))
