"""Splitting a described decoder among ranks: attention by heads, MLPs by inner width, tables by rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from shardwise.models.spec import AttentionSpec, EagleSpec, LayerSpec, LinearSpec, ModelSpec, NormSpec
from shardwise.sharding.ranges import Dealer, Ranges, runs_of, scaled
from shardwise.sharding.tensor_plan import DecoderPlan, TensorPlan


def plan_decoder(
    description: ModelSpec,
    shares: Sequence[float],
    inner_step: int = 1,
    layers: range | None = None,
    whole_experts: bool = False,
) -> DecoderPlan:
    """A rank's attributes are its `words`, and its `heads`, `inner` units and `experts` as one range for each layer.

    Inner units are dealt `inner_step` at a time, which keeps blocks of quantized weights whole.
    """
    planner = _Planner(description, len(shares))
    layers = range(len(description.layers)) if layers is None else layers
    is_last = layers.stop == len(description.layers)
    words = planner.add_ends(Dealer(shares), layers.start == 0, is_last)
    head_dealer, inner_dealer, expert_dealer = Dealer(shares), Dealer(shares), Dealer(shares)
    dealt: dict[str, list[Sequence[range]]] = {"heads": [], "inner": [], "experts": []}
    for layer in description.layers[layers.start : layers.stop]:
        units, experts = range(layer.inner or description.inner), [range(len(layer.mlps))] * len(shares)
        if whole_experts and layer.router:
            inner, experts = [units] * len(shares), expert_dealer.deal(len(layer.mlps))
        else:
            runs = inner_dealer.deal(len(units[::inner_step]))
            inner = [units[run.start * inner_step : run.stop * inner_step] for run in runs]
        heads = head_dealer.deal(description.heads)
        planner.add_layer(layer, heads, inner, experts)
        for by_layer, by_rank in zip(dealt.values(), (heads, inner, experts), strict=True):
            by_layer.append(by_rank)
    if description.eagle:
        planner.add_eagle(description.eagle, words)
    attributes = tuple(
        {"words": words[rank]} | {name: [runs[rank] for runs in by_layer] for name, by_layer in dealt.items()}
        for rank in range(len(shares))
    )
    return DecoderPlan(planner.tensors, attributes, layers, is_last)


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


def rows_held(plan: DecoderPlan, table: str, rank: int) -> range:
    return plan.tensors[table].selection(rank)[0][0]


def _alone(runs: Sequence[range], size: int = 1) -> tuple[Ranges, ...]:
    return tuple((scaled(run, size),) for run in runs)


class _Planner:
    def __init__(self, description: ModelSpec, ranks: int) -> None:
        self._model, self._ranks = description, ranks
        self.tensors: dict[str, TensorPlan] = {}

    def add_ends(self, dealer: Dealer, is_first: bool, is_last: bool) -> Sequence[range]:
        """Returns each rank's token ids. The first and the last stage each hold a tied table."""
        model, words = self._model, dealer.deal(self._model.vocabulary)
        width, project_in, project_out = model.narrow_embedding or (model.hidden, None, None)
        if is_first:
            if project_in:
                self.tensors[project_in.weight] = TensorPlan((model.hidden, width))
            self._split_outputs(LinearSpec(model.embedding), (model.vocabulary, width), _alone(words))
            if model.position_table:
                rows = model.context + model.position_offset
                self._split_outputs(LinearSpec(model.position_table), (rows, model.hidden), _alone(dealer.deal(rows)))
            self._replicate_norms(model.hidden, model.embedding_norm)
        if is_last:
            if project_out:
                self.tensors[project_out.weight] = TensorPlan((width, model.hidden))
            head = LinearSpec(model.head_weight, model.head.bias)
            self._split_outputs(head, (model.vocabulary, width), _alone(words))
            self._replicate_norms(model.hidden, model.final_norm)
        return words

    def add_eagle(self, eagle: EagleSpec, words: Sequence[range]) -> None:
        """Every rank holds the fusion, whose inputs and outputs they all need whole."""
        model = self._model
        self.tensors[eagle.fusion.weight] = TensorPlan((model.hidden, eagle.fusion_inputs))
        if eagle.fusion.bias:
            self.tensors[eagle.fusion.bias] = TensorPlan((model.hidden,))
        self._replicate_norms(model.hidden, eagle.feature_norm)
        for linear in model.layers[0].attention.qkv if eagle.feature_norm else ():
            planned = self.tensors[linear.weight]
            self.tensors[linear.weight] = replace(planned, shape=(planned.shape[0], 2 * model.hidden))
        if eagle.words:
            # A rank with none of them holds one row that goes unread, so that no kernel gets an empty matrix.
            rows = tuple(runs_of([row for row, word in enumerate(eagle.words) if word in own] or [0]) for own in words)
            self._split_outputs(model.head, (len(eagle.words), model.hidden), rows)
        for name in eagle.borrowed:
            del self.tensors[name]

    def add_layer(
        self, layer: LayerSpec, heads: Sequence[range], inner: Sequence[range], experts: Sequence[range]
    ) -> None:
        model = self._model
        self._replicate_norms(model.hidden, layer.attention_norm, layer.mlp_norm, *(layer.output_norms or ()))
        self._replicate_norms(model.head_dim, layer.attention.query_norm, layer.attention.key_norm)
        self._split_attention(layer.attention, heads)
        if layer.router:
            self.tensors[layer.router.weight] = TensorPlan((len(layer.mlps), model.hidden))
        for name, shape in layer.activation.learned:
            self.tensors[name] = TensorPlan(shape)
        width = layer.inner or model.inner
        for index, mlp in enumerate(layer.mlps):
            own = [run if index in held else range(0) for run, held in zip(inner, experts, strict=True)]
            units = _alone(own)
            self._split_inputs(mlp.down, (model.hidden, width), units)
            if mlp.up.half is None:
                for linear in filter(None, (mlp.gate, mlp.up)):
                    self._split_outputs(linear, (width, model.hidden), units)
            else:
                halves = tuple((run, scaled(run, 1, width)) for run in own)
                self._split_outputs(mlp.up, (2 * width, model.hidden), halves)

    def _split_attention(self, attention: AttentionSpec, heads: Sequence[range]) -> None:
        """A rank's rows, joined in order, are always its queries, then its keys, then its values."""
        model, dim = self._model, self._model.head_dim
        queries = _alone(heads, dim)
        width, kv_width = model.heads * dim, model.kv_heads * dim
        self._split_inputs(attention.output, (model.hidden, width), queries)
        if len(attention.qkv) == 3:
            query, key, value = attention.qkv
            self._split_outputs(query, (width, model.hidden), queries)
            kv_rows = _alone([model.kv_heads_read_by(run) for run in heads], dim)
            for linear in (key, value):
                self._split_outputs(linear, (kv_width, model.hidden), kv_rows)
            return

        def fused_rows(run: range) -> Ranges:
            if attention.fused_by_head:
                return tuple(scaled(range(1), dim, (3 * head + part) * dim) for part in range(3) for head in run)
            kv_heads = model.kv_heads_read_by(run)
            return scaled(run, dim), scaled(kv_heads, dim, width), scaled(kv_heads, dim, width + kv_width)

        self._split_outputs(attention.qkv[0], (width + 2 * kv_width, model.hidden), tuple(map(fused_rows, heads)))

    def _split_outputs(self, linear: LinearSpec, shape: tuple[int, int], ranges: tuple[Ranges, ...]) -> None:
        self._split_weight(linear, shape, 0, ranges)
        if linear.bias:
            self.tensors[linear.bias] = TensorPlan(shape[:1], {0: ranges})

    def _split_inputs(self, linear: LinearSpec, shape: tuple[int, int], ranges: tuple[Ranges, ...]) -> None:
        self._split_weight(linear, shape, 1, ranges)
        if linear.bias:  # the ranks' results are summed, so only one adds it
            adder = next(rank for rank, runs in enumerate(ranges) if any(runs))
            held = tuple((range(shape[0]),) * (rank == adder) for rank in range(self._ranks))
            self.tensors[linear.bias] = TensorPlan(shape[:1], {0: held})

    def _split_weight(self, linear: LinearSpec, shape: tuple[int, int], axis: int, ranges: tuple[Ranges, ...]) -> None:
        if linear.transposed:
            shape, axis = shape[::-1], 1 - axis
        self.tensors[linear.weight] = TensorPlan(shape, {axis: ranges})

    def _replicate_norms(self, width: int, *norms: NormSpec | None) -> None:
        for norm in filter(None, norms):
            for name in filter(None, (norm.weight, norm.bias)):
                self.tensors[name] = TensorPlan((width,))
