"""Splitting a described decoder among ranks: attention by heads, MLPs by inner width, tables by rows."""

from collections.abc import Sequence
from dataclasses import replace

from shardwise.decoder.description import AttentionSpec, Description, EagleSpec, LayerSpec, LinearSpec, NormSpec
from shardwise.sharding.ranges import Dealer, Ranges, runs_of, scaled
from shardwise.sharding.tensors import DecoderPlan, TensorPlan


def plan_decoder(description: Description, shares: Sequence[float], inner_step: int = 1) -> DecoderPlan:
    """Each rank's attributes are its `words`, and its `heads` and its `inner` units as one range for each layer.

    Inner units are dealt `inner_step` at a time, which keeps blocks of quantized weights whole.
    """
    planner = _Planner(description, len(shares))
    head_dealer, inner_dealer = Dealer(shares), Dealer(shares)
    heads = [head_dealer.deal(description.heads) for _ in description.layers]
    inner = [
        [units[run.start * inner_step : run.stop * inner_step] for run in inner_dealer.deal(len(units[::inner_step]))]
        for units in (range(layer.inner or description.inner) for layer in description.layers)
    ]
    words = planner.add_ends(Dealer(shares))
    for layer, layer_heads, layer_inner in zip(description.layers, heads, inner, strict=True):
        planner.add_layer(layer, layer_heads, layer_inner)
    if description.eagle:
        planner.add_eagle(description.eagle, words)
    attributes = tuple(
        {"words": words[rank], "heads": [runs[rank] for runs in heads], "inner": [runs[rank] for runs in inner]}
        for rank in range(len(shares))
    )
    return DecoderPlan(planner.tensors, attributes)


def rows_held(plan: DecoderPlan, table: str, rank: int) -> range:
    return plan.tensors[table].selection(rank)[0][0]


def _alone(runs: Sequence[range], size: int = 1) -> tuple[Ranges, ...]:
    return tuple((scaled(run, size),) for run in runs)


class _Planner:
    def __init__(self, description: Description, ranks: int) -> None:
        self._model, self._ranks = description, ranks
        self.tensors: dict[str, TensorPlan] = {}

    def add_ends(self, dealer: Dealer) -> Sequence[range]:
        """Returns each rank's token ids."""
        model = self._model
        width = model.hidden
        if model.narrow_embedding:
            width, project_in, project_out = model.narrow_embedding
            self.tensors[project_in.weight] = TensorPlan((model.hidden, width))
            self.tensors[project_out.weight] = TensorPlan((width, model.hidden))
        words = dealer.deal(model.vocabulary)
        for table in (LinearSpec(model.embedding), LinearSpec(model.head_weight, model.head.bias)):
            self._split_outputs(table, (model.vocabulary, width), _alone(words))
        if model.position_table:
            rows = model.context + model.position_offset
            self._split_outputs(LinearSpec(model.position_table), (rows, model.hidden), _alone(dealer.deal(rows)))
        self._replicate_norms(model.hidden, model.embedding_norm, model.final_norm)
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

    def add_layer(self, layer: LayerSpec, heads: Sequence[range], inner: Sequence[range]) -> None:
        model = self._model
        self._replicate_norms(model.hidden, layer.attention_norm, layer.mlp_norm, *(layer.output_norms or ()))
        self._replicate_norms(model.head_dim, layer.attention.query_norm, layer.attention.key_norm)
        self._split_attention(layer.attention, heads)
        if layer.router:
            self.tensors[layer.router.weight] = TensorPlan((len(layer.mlps), model.hidden))
        for name, shape in layer.activation.learned:
            self.tensors[name] = TensorPlan(shape)
        width, units = layer.inner or model.inner, _alone(inner)
        for mlp in layer.mlps:
            self._split_inputs(mlp.down, (model.hidden, width), units)
            if mlp.up.half is None:
                for linear in filter(None, (mlp.gate, mlp.up)):
                    self._split_outputs(linear, (width, model.hidden), units)
            else:
                halves = tuple((run, scaled(run, 1, width)) for run in inner)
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
        if linear.bias:  # the ranks' results are summed, so only the first adds it
            self.tensors[linear.bias] = TensorPlan(shape[:1], {0: ((range(shape[0]),), *[()] * (self._ranks - 1))})

    def _split_weight(self, linear: LinearSpec, shape: tuple[int, int], axis: int, ranges: tuple[Ranges, ...]) -> None:
        if linear.transposed:
            shape, axis = shape[::-1], 1 - axis
        self.tensors[linear.weight] = TensorPlan(shape, {axis: ranges})

    def _replicate_norms(self, width: int, *norms: NormSpec | None) -> None:
        for norm in filter(None, norms):
            for name in filter(None, (norm.weight, norm.bias)):
                self.tensors[name] = TensorPlan((width,))
