"""Splitting a decoder among ranks: tables by rows, each sublayer in its own way, and layers among stages."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Generic, TypeVar

from shardwise.backends.cache_spec import CacheGroups
from shardwise.models.layers.interface import FeedForwardSpec, MixerSpec, Shard, Sizing, SublayerSpec
from shardwise.models.spec import EagleSpec, ModelSpec
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_specs import LinearSpec
from shardwise.sharding.ranges import Ranges, runs_of, total_length
from shardwise.sharding.tensor_plan import TensorPlan

Spec = TypeVar("Spec", bound=SublayerSpec, covariant=True)


@dataclass(frozen=True)
class Sharded(Generic[Spec]):
    spec: Spec
    shards: Sequence[Shard]  # by rank


@dataclass(frozen=True)
class DecoderPlan:
    """Of one pipeline stage."""

    tensors: dict[str, TensorPlan]
    vocab_ranges: list[range]  # by rank
    mixers: dict[int, Sharded[MixerSpec]]  # by layer
    feed_forwards: dict[int, Sharded[FeedForwardSpec]]
    layers: range
    is_last: bool  # so it has the output head
    lends_head: bool = False  # it has that too, for a draft head

    @property
    def ranks(self) -> int:
        return len(self.vocab_ranges)

    @property
    def sublayers(self) -> list[Sharded[SublayerSpec]]:
        return [*self.mixers.values(), *self.feed_forwards.values()]

    @property
    def routed(self) -> dict[str, float]:
        return {name: share for each in self.sublayers for name, share in each.spec.routed.items()}

    def parameters_held(self, rank: int) -> int:
        return sum(count * math.prod(self.tensors[name].local_shape(rank)) for name, count in self.alike({}).items())

    def alike(self, formats: Mapping[str, object]) -> dict[str, int]:
        """One of the tensors that share a plan and a format, as a layer's experts do, and how many they are."""
        keys = list(zip(map(id, self.tensors.values()), map(formats.get, self.tensors), strict=True))
        names = dict(zip(keys, self.tensors, strict=True))
        return {names[key]: count for key, count in Counter(keys).items()}

    def cache_buffers(self, groups: CacheGroups) -> list[list[int]]:
        """The layers that share each."""
        return groups.buffers(layer for layer, each in self.mixers.items() if each.spec.cache_shape)

    def cache_bytes(self, ranks: Sequence[int], sizing: Sizing, groups: CacheGroups) -> int:
        """For each slot of the pool, on a device with room for any of these ranks."""
        buffers = [[self.mixers[layer] for layer in layers] for layers in self.cache_buffers(groups)]
        return sum(
            max(each.spec.cache_bytes(each.shards[rank], sizing) for each in mixers for rank in ranks)
            for mixers in buffers
        )

    def held_states(self, rank: int) -> dict[tuple[int, str], tuple[Ranges, ...]]:
        """By layer and name: the rank's indices along every axis."""
        return {
            (layer, name): TensorPlan(sizes, {axis: (each.spec.held_states(each.shards[rank])[name],)}).selection(0)
            for layer, each in self.mixers.items()
            for name, (sizes, axis) in each.spec.state_shapes.items()
        }

    def state_bytes(self, rank: int) -> int:
        """For each slot."""
        return sum(4 * math.prod(map(total_length, held)) for held in self.held_states(rank).values())

    def activations(self, rank: int, sizing: Sizing) -> int:
        """For each token, of the widest mixer and the widest feed-forward. Layers reuse each other's buffers."""
        return sum(
            max((each.spec.activations(each.shards[rank], sizing) for each in role.values()), default=0)
            for role in (self.mixers, self.feed_forwards)
        )


def plan_decoder(
    spec: ModelSpec,
    shares: Sequence[float],
    aligned_from: float = math.inf,
    layers: range | None = None,
    whole_experts: bool = False,
    lends_head: bool = False,
) -> DecoderPlan:
    """Inner widths of at least `aligned_from` are split in whole quantization blocks."""
    splitter = Splitter(spec.hidden, shares, aligned_from, whole_experts)
    layers = range(len(spec.layers)) if layers is None else layers
    is_last, vocab_ranges = layers.stop == len(spec.layers), splitter.deal("rows", spec.vocabulary)
    if layers.start == 0:
        _split_entry(spec, splitter, vocab_ranges)
    if is_last or lends_head:
        _split_exit(spec, splitter, vocab_ranges)
    mixers, feed_forwards = {}, {}
    for index in layers:
        layer = spec.layers[index]
        splitter.replicate_norms(spec.hidden, *layer.norms, *layer.output_norms)
        splitter.replicate(layer.scalar, 1)
        if layer.embedding_gate:
            layer.embedding_gate.split(splitter)
        if layer.mixer:
            mixers[index] = Sharded(layer.mixer, layer.mixer.split(splitter))
        if layer.feed_forward:
            feed_forwards[index] = Sharded(layer.feed_forward, layer.feed_forward.split(splitter))
    if spec.eagle:
        _split_eagle(spec, spec.eagle, splitter, vocab_ranges)
    return DecoderPlan(splitter.tensors, vocab_ranges, mixers, feed_forwards, layers, is_last, lends_head)


def deal_layers(costs: Sequence[float], shares: Sequence[float]) -> list[range]:
    """A run of at least one layer for each stage, such that the slowest stage is as fast as it can be."""
    ends = list(accumulate(costs, initial=0))

    @cache
    def best(stage: int, start: int) -> tuple[list[float], list[range]]:
        """The times of the stages from this one on, longest first, and their layers."""
        later = len(shares) - 1 - stage
        choices = []
        for stop in range(start + 1, len(costs) - later + 1) if later else [len(costs)]:
            times, runs = best(stage + 1, stop) if later else ([], [])
            own = (ends[stop] - ends[start]) / shares[stage]
            choices.append((sorted([own, *times], reverse=True), [range(start, stop), *runs]))
        return min(reversed(choices), key=lambda choice: choice[0])

    return best(0, 0)[1]


def _split_entry(spec: ModelSpec, splitter: Splitter, vocab_ranges: Sequence[range]) -> None:
    width = spec.embedding_width
    if spec.narrow_embedding:
        splitter.replicate(spec.narrow_embedding[1].weight, spec.hidden, width)
    splitter.split_outputs(LinearSpec(spec.embedding), (spec.vocabulary, width), indices_of(vocab_ranges))
    if spec.position_table:
        rows = spec.context + spec.position_offset
        held = indices_of(splitter.deal("rows", rows))
        splitter.split_outputs(LinearSpec(spec.position_table), (rows, spec.hidden), held)
    splitter.replicate_norms(spec.hidden, spec.embedding_norm)
    if spec.per_layer_embeddings:
        spec.per_layer_embeddings.split(splitter, spec.vocabulary, vocab_ranges)


def _split_exit(spec: ModelSpec, splitter: Splitter, vocab_ranges: Sequence[range]) -> None:
    """The first and the last stage each hold a tied table."""
    width, head = spec.embedding_width, LinearSpec(spec.head_weight, spec.head.bias)
    if spec.narrow_embedding:
        splitter.replicate(spec.narrow_embedding[2].weight, width, spec.hidden)
    splitter.split_outputs(head, (spec.vocabulary, width), indices_of(vocab_ranges))
    splitter.replicate_norms(spec.hidden, spec.final_norm)


def _split_eagle(spec: ModelSpec, eagle: EagleSpec, splitter: Splitter, vocab_ranges: Sequence[range]) -> None:
    """Every rank holds the fusion, whose inputs and outputs they all need whole."""
    splitter.replicate(eagle.fusion.weight, spec.hidden, eagle.fusion_inputs)
    splitter.replicate(eagle.fusion.bias, spec.hidden)
    splitter.replicate_norms(spec.hidden, eagle.feature_norm, eagle.embedding_norm)
    if ids := eagle.token_ids:
        # A rank with none of them holds one row that goes unread, so that no kernel gets an empty matrix.
        rows = tuple(runs_of([row for row, token in enumerate(ids) if token in own] or [0]) for own in vocab_ranges)
        splitter.split_outputs(spec.head, (len(ids), spec.hidden), rows)
    for name in eagle.borrowed:
        del splitter.tensors[name]
