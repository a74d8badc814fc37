"""A decoder laid out on devices: each stage's plan, and what each rank needs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from shardwise.backends.cache_spec import CacheGroups, group_layers
from shardwise.backends.cpu.weight_layout import padded
from shardwise.backends.interface import Capacity
from shardwise.backends.platform import TORCH_PROCESS_BYTES
from shardwise.checkpoint.wrapped import TowerSource
from shardwise.combinations import Limit
from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.models.identity import settings_of
from shardwise.models.layers.interface import Sizing
from shardwise.models.quantize import formats_of, shapes_read
from shardwise.models.shard_plan import DecoderPlan, deal_layers, plan_decoder
from shardwise.models.spec import ModelSpec
from shardwise.models.unmerged import UnmergedAdapter
from shardwise.planning.devices import Machine
from shardwise.planning.memory import Footprint, MemoryBudget
from shardwise.protocol.draft_tree import Kind, SpeculativeConfig, read_shape
from shardwise.protocol.job import DecoderJob
from shardwise.quantization.codes import BLOCK, QuantFormat
from shardwise.tensors.dtypes import STORAGE
from shardwise.tensors.sources import TensorSource

_DRAFT_OVERHEAD = 0.03  # of the model's step for one token: a draft's step, beyond reading its weights
_MOST_ASKED_DRAFT_COST = 0.5  # so that a draft as large as the model still runs, if the user gave draft_tokens


@dataclass(frozen=True)
class ModelInfo:
    """What was settled for a language model."""

    devices: list[str]
    dtype: str
    backend: str
    vocabulary: int
    states: list[str]  # the names of the hidden states that a request can ask for
    parameters: int  # that the ranks read in all
    wanted_context: int
    context: int
    images: Any = None  # as PromptReader takes it
    embedding_width: int | None = None  # None where prompts cannot be given as vectors
    hosts: Sequence[str] = ()  # by rank, on a cluster
    check_caller: Callable[[], None] | None = None  # raises if the caller has patches that the ranks would miss
    route: str = "the optimized implementation"
    reuses_prefixes: bool = True
    decoder_start: int | None = None  # of an encoder-decoder, whose prompt goes to the encoder


@dataclass(frozen=True)
class ModelWeights:
    """A decoder before it is laid out."""

    spec: ModelSpec
    dtype: str
    quantize: str | None
    tensors: Mapping[str, TensorSource] | None = None  # None if they are random, or not fetched yet
    tower: TowerSource | None = None
    expected_formats: Mapping[str, QuantFormat] = field(default_factory=dict)  # of tensors that are not fetched yet
    adapters: Sequence[UnmergedAdapter] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """What two copies of the model must agree in, beside their tensors."""
        return settings_of(self.spec)


def speculation_for(options: Options, kind: Kind, share: float, token_cost: float) -> SpeculativeConfig:
    """`share` is what a draft's step reads, as a part of what the model's does."""
    asked, cost = options.draft_tokens, 0.0 if kind == "ngram" else share + _DRAFT_OVERHEAD
    cost = cost if asked is None else min(cost, _MOST_ASKED_DRAFT_COST)
    return SpeculativeConfig(kind, read_shape(asked, kind), cost, token_cost)


class Layout(MemoryBudget):
    def __init__(
        self,
        model: ModelWeights,
        devices: list[str],
        options: Options,
        draft: ModelWeights | None = None,
        machines: Sequence[Machine] = (),
        is_draft: bool = False,
    ) -> None:
        """The cache is split by position only if `options` says so in as many words."""
        self.weights, self.spec = model, (spec := model.spec)
        super().__init__(model.dtype, devices, options, spec.context, spec.context_limit, machines, spec.two_way_tokens)
        if not (platform := self.platform).mixes_adapters:
            options.check_against(Limit.MERGING_BACKEND, backend=platform.name)
        self.quant_formats = formats_of(spec, model.tensors or {}, model.quantize) | dict(model.expected_formats)
        platform.check_formats(each.kind for each in self.quant_formats.values())
        self.spread = self.grid.tp if options.cache_split == "positions" else 1
        self.sizing = Sizing(spec.hidden, self.kv_dtype, self.spread, platform.runs_experts_at_once)
        self.draft: Layout | None = Layout(draft, *options.for_draft(devices), is_draft=True) if draft else None
        self.plan, self.stages = self._plans(options)
        if model.tower and not machines:
            self.reserved = TORCH_PROCESS_BYTES + 2 * model.tower.weight_bytes  # as much again to work in
        self._complete(bool(spec.state_shapes), is_draft)

    def job(self, capacity: Capacity, plan: DecoderPlan | None = None) -> DecoderJob:
        """For one of the stages, or by default for the whole model."""
        plan, found = plan or self.plan, self.weights.tensors
        tensors = None if found is None else {name: found[name] for name in shapes_read(self.spec, plan)}
        quant_formats = {name: each for name, each in self.quant_formats.items() if name in plan.tensors}
        own = capacity if self.spec.state_shapes else replace(capacity, state_slots=0)
        job = DecoderJob(self.spec, plan, tensors, quant_formats, self.dtype, self.kv_dtype, own)
        if self.draft and (plan.layers.start == 0 or self.draft.spec.eagle):
            of_draft = replace(capacity, starts_as_zeros=bool(self.draft.spec.eagle))
            part = self.draft._plan_of_features() if plan.layers.start else None
            job = replace(job, draft=replace(self.draft.job(of_draft, part), speculation=None))
        return replace(job, speculation=self._speculation(), adapters=self.weights.adapters)

    def bytes_of(self, name: str, shape: tuple[int, ...]) -> int:
        if name in self.quant_formats:
            return int(math.prod(shape) * self.platform.block_bytes(self.quant_formats[name]) / BLOCK)
        return math.prod(shape) * (STORAGE[self.dtype].itemsize if len(shape) == 2 else 4)

    def _plan_of_features(self) -> DecoderPlan:
        """Of a draft head, for the model's later stages."""
        eagle = self.spec.eagle
        names = (eagle.fusion.weight, eagle.fusion.bias) if eagle and eagle.taps else ()
        tensors = {name: each for name, each in self.plan.tensors.items() if name in names}
        return replace(self.plan, tensors=tensors, mixers={}, feed_forwards={}, layers=range(0))

    def _plans(self, options: Options) -> tuple[DecoderPlan, list[DecoderPlan]]:
        """Of the whole model on the first stage's ranks, and of each stage."""
        model, pp = self.spec, self.grid.pp
        if pp > len(model.layers):
            raise InvalidArgument(f"pp is {pp}, but the model has only {len(model.layers)} layers. Use fewer stages.")
        if pp > len(runs := model.inseparable):
            raise InvalidArgument(
                f"pp is {pp}, but layers that share a KV cache or a selection of tokens must be in one stage. "
                f"Use at most {len(runs)}."
            )
        if not any(each.routed for each in model.sublayers):
            options.check_against(Limit.NO_EXPERTS)
        aligned_from = 0 if self.quant_formats else self.platform.aligns_from_width
        shares = [self.shares[ranks.start : ranks.stop] for ranks in self.grid.stages[:pp]]

        def plan(own: Sequence[float], layers: range | None, lends_head: bool = False) -> DecoderPlan:
            return plan_decoder(model, own, aligned_from, layers, options.expert_parallel, lends_head)

        whole = plan(shares[0], None)
        if pp == 1:
            return whole, [whole]
        lends = [bool(self.draft and self.draft.spec.borrows_head), *[False] * (len(runs) - 1)]
        costs = [self.bytes_read_per_token(plan([1], *each)) for each in zip(runs, lends, strict=True)]
        costs[0] += self.draft.bytes_read_per_token(self.draft.plan) if self.draft else 0
        dealt = deal_layers(costs, list(map(sum, shares)))
        return whole, list(map(plan, shares, (range(runs[own[0]].start, runs[own[-1]].stop) for own in dealt), lends))

    def _cache_groups(self) -> CacheGroups:
        mixers, shapes = self.spec.mixers, self.spec.cache_shapes
        reaches = {layer: mixers[layer].cache.reach(self._options.sparsity, self.context) for layer in shapes}
        can_share_buffers = all(
            wider % narrower == 0 for narrower, wider in pairwise(sorted(each.head_dim for each in shapes.values()))
        )
        return group_layers(reaches, [plan.layers for plan in self.stages]) if can_share_buffers else CacheGroups()

    def _speculation(self) -> SpeculativeConfig | None:
        if self._options.draft is None:
            return None
        kind: Kind = "ngram"
        share = 0.0
        if self.draft:
            draft, head = self.draft.spec, self.spec.head_weight
            kind, read = "eagle" if draft.eagle else "model", self.draft.bytes_read_per_token(self.draft.plan)
            if draft.borrows_head:
                read += self.bytes_of(head, self.plan.tensors[head].shape)
            share = read / self.bytes_read_per_token(self.plan)
        written = sum(map(self.plan.state_bytes, range(self.plan.ranks)))  # each draft token leaves a state
        token_cost = self.platform.token_cost(self.devices) + written / self.bytes_read_per_token(self.plan)
        return speculation_for(self._options, kind, share, token_cost)

    def bytes_read_per_token(self, plan: DecoderPlan) -> float:
        """Of weights, that a step reads."""
        model = self.spec
        shares = dict.fromkeys([*model.token_tables, model.position_table], 0.0) | plan.routed
        if plan.is_last:
            shares[model.head_weight] = 1.0
        counts = plan.alike(self.quant_formats).items()
        return sum(
            count * shares.get(name, 1) * self.bytes_of(name, plan.tensors[name].shape) for name, count in counts
        )

    def _own_parameters(self) -> int:
        return sum(plan.parameters_held(rank) for plan in self.stages for rank in range(plan.ranks))

    def _own_footprints(self) -> list[Footprint]:
        if self.platform.pads_shards:
            return [self._padded_footprint()] * self.grid.tp
        return [each for plan in self.stages for each in self._footprints(plan)]

    def _padded_footprint(self) -> Footprint:
        """Of a rank that holds as much of each tensor and each cache as any other."""
        plan, ranks = self.plan, range(self.grid.tp)
        gathered, scores = self.platform.gathered_attention(self.step, self.context)
        mixers = plan.mixers.values()
        attention = max(each.spec.gathered_floats(shard, gathered, scores) for each in mixers for shard in each.shards)
        return Footprint(
            weights=sum(
                max(self.bytes_of(name, each.local_shape(rank)) for rank in ranks)
                for name, each in plan.tensors.items()
            ),
            working=max(each.working for each in self._footprints(plan)) + 4 * attention,
            cache_per_token=self._cache_per_token(plan, ranks),
        )

    def _footprints(self, plan: DecoderPlan) -> list[Footprint]:
        counts = plan.alike(self.quant_formats)
        return [self._footprint(plan, rank, counts) for rank in range(plan.ranks)]

    def _footprint(self, plan: DecoderPlan, rank: int, counts: Mapping[str, int]) -> Footprint:
        model = self.spec
        widths = (5 + model.deepstack) * model.hidden + plan.activations(rank, self.sizing)
        if embeddings := model.per_layer_embeddings:
            widths += 4 * embeddings.layers * embeddings.width
        if model.eagle:  # the features, before they are fused
            widths += model.eagle.fusion_inputs
        tokens, outputs = self.step
        # Of the logits. A device that samples also holds the penalties' history.
        copies = 6 if self.platform.samples_on_device else 3
        logits = len(plan.vocab_ranges[rank]) if plan.is_last else 0
        weights = sum(counts[name] * self.bytes_of(name, plan.tensors[name].local_shape(rank)) for name in counts)
        return Footprint(
            weights=weights + self._adapter_bytes(plan, rank),
            working=4 * (tokens * widths + copies * outputs * logits),
            cache_per_token=self._cache_per_token(plan, [rank]),
            state_per_slot=plan.state_bytes(rank),
        )

    def _adapter_bytes(self, plan: DecoderPlan, rank: int) -> int:
        changes = (item for each in self.weights.adapters for item in (*each.linears.items(), *each.tables.items()))
        return STORAGE[self.dtype].itemsize * sum(
            padded(change.right.shape[0]) * sum(plan.tensors[name].local_shape(rank))
            for name, change in changes
            if name in plan.tensors
        )

    def _cache_per_token(self, plan: DecoderPlan, ranks: Sequence[int]) -> int:
        """A token of kv_cache_tokens is a slot in the pool for each group."""
        return -(-plan.cache_bytes(ranks, self.sizing, self.cache_groups) * len(self.cache_groups) // self.spread)
