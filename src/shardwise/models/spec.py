"""A decoder as plain data: its sizes, its switches, and the names of its tensors in a checkpoint."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from shardwise.combinations import LayerFeature
from shardwise.models.layers.interface import CacheShape, FeedForwardSpec, MixerSpec, SublayerSpec
from shardwise.models.layers.per_layer_embeddings import EmbeddingGateSpec, PerLayerEmbeddingsSpec
from shardwise.models.stacks import Stack
from shardwise.models.weight_specs import LinearSpec, NormSpec, StateShape

# How a layer joins its mixer (A) and its feed-forward (M) to its input x, through the norms N1 and N2:
Residual = Literal[
    "pre_norm",  # x += A(N1 x); x += M(N2 x)
    "parallel",  # x += A(N1 x) + M(N2 x)
    "post_norm",  # x = N1(x + A x); x = N2(x + M x)
    "from_norm",  # x = N1 x; x += A x; x = N2 x; x += M x
]


@dataclass(frozen=True)
class LayerSpec:
    """It may lack either the mixer or the feed-forward."""

    name: str
    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | None
    norms: tuple[NormSpec, ...]  # one for each sublayer
    output_norms: tuple[NormSpec, ...] = ()  # none, or one on the result of each, with "pre_norm"
    embedding_gate: EmbeddingGateSpec | None = None  # in a model with per-layer embeddings
    scalar: str | None = None  # the tensor whose one item multiplies the layer's output

    @property
    def sublayers(self) -> list[SublayerSpec]:
        return [each for each in (self.mixer, self.feed_forward) if each]


@dataclass(frozen=True)
class EagleSpec:
    """What makes a spec that of an EAGLE head or an MTP layer. Its vocabulary is the model's."""

    fusion: LinearSpec  # of the embedding and the features, or with taps, of their states
    fusion_inputs: int
    taps: tuple[int, ...] = ()  # EAGLE-3: the model's layers whose inputs it reads
    feature_norm: NormSpec | None = None  # EAGLE-3 and MTP
    is_residual_normed: bool = False
    embedding_norm: NormSpec | None = None  # MTP
    token_ids: tuple[int, ...] | None = None  # that of each row of the output head, if it has fewer than the model's
    borrowed: frozenset[str] = frozenset()  # the tables for which it uses the model's

    def taps_in(self, stage: range) -> list[int]:
        """Those that a stage with these layers reads. A layer's input belongs to the stage that computes it."""
        return [tap for tap in self.taps if max(tap - 1, 0) in stage]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    context: int  # the default length
    context_limit: int | None  # None where positions have no end

    embedding: str
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    head: LinearSpec
    tied: bool

    residual: Residual = "pre_norm"
    embedding_scale: float = 1.0  # of the table's rows, and not of prompt embeddings
    input_scale: float = 1.0  # of whatever enters the first layer
    residual_scale: float = 1.0  # of each sublayer's result, before it is added
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    position_table: str | None = None
    position_offset: int = 0  # the table's row for position 0
    embedding_norm: NormSpec | None = None
    narrow_embedding: tuple[int, LinearSpec, LinearSpec] | None = None  # its width; projections in and out
    per_layer_embeddings: PerLayerEmbeddingsSpec | None = None
    eagle: EagleSpec | None = None
    deepstack: int = 0  # after so many of the first layers, more features of images are added
    two_way_tokens: int = 0  # the most that an image has, if its tokens attend to each other both ways
    also_needs: frozenset[LayerFeature] = frozenset()  # beside what its sublayers need
    read_as: tuple[tuple[int, int], ...] = ()  # a media placeholder with no media, and the id that is read for it

    prefix: str = "model."  # which a checkpoint of the bare model leaves out
    renames: tuple[tuple[str, str], ...] = ()  # other spellings in checkpoints, and ours
    unused: tuple[str, ...] = ()  # tensors that transformers loads, and does not apply

    @property
    def head_weight(self) -> str:
        return self.embedding if self.tied else self.head.weight

    @property
    def inseparable(self) -> list[range]:
        """The runs of layers between which a stage may end."""
        needed = {layer: each.depends_on for layer, each in self.mixers.items() if each.depends_on is not None}
        tied = {later for layer, earlier in needed.items() for later in range(earlier + 1, layer + 1)}
        return [range(*run) for run in pairwise(each for each in range(len(self.layers) + 1) if each not in tied)]

    @property
    def token_tables(self) -> list[str]:
        """In which a step looks up its ids."""
        return [self.embedding, *([self.per_layer_embeddings.table] if self.per_layer_embeddings else [])]

    @property
    def borrowed(self) -> frozenset[str]:
        return self.eagle.borrowed if self.eagle else frozenset()

    @property
    def borrows_head(self) -> bool:
        return self.head_weight in self.borrowed

    @property
    def embedding_width(self) -> int:
        return self.narrow_embedding[0] if self.narrow_embedding else self.hidden

    @property
    def given_width(self) -> int:
        """Of the vectors that a prompt may bring: embeddings, and beside them the deepstack features."""
        return self.embedding_width + self.deepstack * self.hidden

    @property
    def sublayers(self) -> list[SublayerSpec]:
        return [each for layer in self.layers for each in layer.sublayers]

    @property
    def needs(self) -> frozenset[LayerFeature]:
        return self.also_needs.union(*(each.needs for each in self.sublayers))

    @property
    def mixers(self) -> dict[int, MixerSpec]:
        """By layer."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if layer.mixer}

    @property
    def cache_shapes(self) -> dict[int, CacheShape]:
        """Of the layers that keep keys and values."""
        return {index: shape for index, mixer in self.mixers.items() if (shape := mixer.cache_shape)}

    @property
    def state_shapes(self) -> dict[tuple[int, str], StateShape]:
        """By layer and name."""
        return {
            (index, name): shape for index, each in self.mixers.items() for name, shape in each.state_shapes.items()
        }

    @property
    def short_length(self) -> int | None:
        return max(mixer.short_length for mixer in self.mixers.values()) or None

    @property
    def layer_linears(self) -> list[LinearSpec]:
        gates = [layer.embedding_gate for layer in self.layers if layer.embedding_gate]
        return [linear for parts in (self.sublayers, gates) for each in parts for linear in each.linears]

    @property
    def transposed_weights(self) -> set[str]:
        return {linear.weight for linear in self.layer_linears if linear.transposed}

    @property
    def stacks(self) -> dict[str, Stack]:
        return {name: stack for each in self.sublayers for name, stack in each.stacks.items()}
