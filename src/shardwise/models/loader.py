"""Building one rank's shard of a decoder, or of an EAGLE head, from its weights."""

from dataclasses import replace

import numpy as np

from shardwise.backends.interface import Activation, Cache, Matrix, Projection
from shardwise.backends.kv_cache import LatentCache
from shardwise.models.cache_transfer import HeldCache
from shardwise.models.decoder import Decoder, Entry, Exit, Layer, Table
from shardwise.models.deepstack import Given, WithFeatures
from shardwise.models.eagle import EagleHead
from shardwise.models.layers.interface import Branches
from shardwise.models.layers.per_layer_embeddings import PerLayerEmbeddingsSpec
from shardwise.models.quantize import shapes_read
from shardwise.models.shard_plan import DecoderPlan
from shardwise.models.spec import EagleSpec, ModelSpec
from shardwise.models.state_transfer import HeldState
from shardwise.models.weight_loader import WeightLoader
from shardwise.sharding.ranges import scaled, total_length
from shardwise.tensors.dtypes import convert
from shardwise.tensors.seeded import RandomTensor
from shardwise.tensors.sources import TensorSource


def random_tensors(spec: ModelSpec, plan: DecoderPlan, dtype: str) -> dict[str, TensorSource]:
    """Norm weights lie around 1, and everything else around 0."""
    around_zero, around_one = RandomTensor.make_pool(0, dtype), RandomTensor.make_pool(1, dtype)
    return {
        name: RandomTensor(name, shape, around_one if len(shape) == 1 and "weight" in name else around_zero)
        for name, shape in shapes_read(spec, plan).items()
    }


def load_decoder(spec: ModelSpec, plan: DecoderPlan, loader: WeightLoader) -> Decoder:
    end = _exit(spec, loader) if plan.is_last or plan.lends_head else None
    entry = _entry(spec, loader, end.head.matrix if end and spec.tied else None) if plan.layers.start == 0 else None
    decoder = Decoder(Given(range(spec.hidden), spec.hidden), entry, _layers(spec, plan, loader), end)
    if not plan.is_last:
        decoder = replace(decoder, exit=None, lent_exit=end)
    if spec.per_layer_embeddings:
        return _with_per_layer_embeddings(decoder, spec.per_layer_embeddings, plan, loader)
    return _with_deepstack(decoder, spec, plan.layers, loader.rank) if plan.layers.start < spec.deepstack else decoder


def _with_per_layer_embeddings(
    decoder: Decoder, spec: PerLayerEmbeddingsSpec, plan: DecoderPlan, loader: WeightLoader
) -> Decoder:
    hidden, columns = decoder.given.width, (spec.layers - plan.layers.start) * spec.width
    decoder = replace(decoder, later_embeddings=range(len(plan.layers) * spec.width, columns))
    if decoder.entry:
        return replace(decoder, per_layer_embeddings=spec.load(loader, plan.vocab_ranges[loader.rank]).forward)
    x, embeddings = (Given(run, hidden + columns) for run in (range(hidden), range(hidden, hidden + columns)))
    return replace(decoder, given=x, per_layer_embeddings=lambda ops, _: embeddings.read(ops))


def _with_deepstack(decoder: Decoder, spec: ModelSpec, own: range, rank: int) -> Decoder:
    """A stage is given its input, and beside that the features for its own and later layers."""
    count = spec.deepstack - own.start

    def given(start: int, stop: int) -> Given:
        return Given(scaled(range(start, stop), spec.hidden), (1 + count) * spec.hidden)

    layers = list(decoder.layers)
    for index, layer in enumerate(decoder.layers[:count] if rank == 0 else ()):
        assert layer.feed_forward and not isinstance(layer.feed_forward, Branches)
        layers[index] = replace(layer, feed_forward=WithFeatures(layer.feed_forward, given(1 + index, 2 + index)))
    handed_on = given(1 + len(own), 1 + count) if count > len(own) else None
    return replace(
        decoder, given=given(0, 1), layers=tuple(layers), handed_on=handed_on, ends_with_features=count >= len(own)
    )


def with_features(model: Decoder, plan: DecoderPlan, eagle: EagleSpec, of_head: WeightLoader) -> Decoder:
    """It shares its stage's part of the features that a draft head reads."""
    taps = {}
    for layer in eagle.taps_in(plan.layers):
        index = eagle.taps.index(layer)
        inputs = scaled(range(index, index + 1), eagle.fusion_inputs // len(eagle.taps))
        part = replace(eagle.fusion, inputs=inputs, bias=None if index else eagle.fusion.bias)
        taps[layer - plan.layers.start] = Projection(of_head.matrix(part))
    return replace(model, taps=taps, shares_last_state=not eagle.taps)


def load_eagle(spec: ModelSpec, plan: DecoderPlan, loader: WeightLoader, model: Decoder) -> EagleHead:
    """Beside the model's first stage."""
    eagle, of_model = spec.eagle, model.exit or model.lent_exit
    assert eagle and model.entry
    norm = loader.norm(spec.final_norm) if spec.final_norm else None
    return EagleHead(
        tokens=model.entry.tokens if spec.embedding in eagle.borrowed else _table(loader, spec.embedding),
        hidden=spec.hidden,
        fusion=None if eagle.taps else Projection(loader.matrix(eagle.fusion)),
        feature_norm=loader.norm(eagle.feature_norm) if eagle.feature_norm else None,
        embedding_norm=loader.norm(eagle.embedding_norm) if eagle.embedding_norm else None,
        is_residual_normed=eagle.is_residual_normed,
        layers=_layers(spec, plan, loader),
        exit=replace(of_model, norm=norm) if of_model and spec.borrows_head else _exit(spec, loader),
    )


def _table(loader: WeightLoader, name: str, offset: int = 0, tied: Matrix | None = None) -> Table:
    [rows], _ = loader.planned[name].selection(loader.rank)
    return Table(loader.table(name, tied), rows.start - offset)


def _entry(spec: ModelSpec, loader: WeightLoader, tied: Matrix | None) -> Entry:
    return Entry(
        tokens=_table(loader, spec.embedding, tied=tied),
        scale=convert(convert(np.array([spec.embedding_scale]), loader.dtype), "float32").item(),
        given=Given(range(spec.embedding_width), spec.given_width),
        positions=_table(loader, spec.position_table, spec.position_offset) if spec.position_table else None,
        project_in=Projection(loader.matrix(spec.narrow_embedding[1])) if spec.narrow_embedding else None,
        norm=loader.norm(spec.embedding_norm) if spec.embedding_norm else None,
        input_scale=spec.input_scale,
    )


def _exit(spec: ModelSpec, loader: WeightLoader) -> Exit:
    head = loader.matrix(replace(spec.head, weight=spec.head_weight), bias_scale=spec.logit_scale)
    return Exit(
        norm=loader.norm(spec.final_norm) if spec.final_norm else None,
        project_out=Projection(loader.matrix(spec.narrow_embedding[2])) if spec.narrow_embedding else None,
        head=Projection(head, None, Activation("soft_cap", (cap,)) if (cap := spec.logit_soft_cap) else None),
        logit_scale=spec.logit_scale,
    )


def _allocate_caches(spec: ModelSpec, plan: DecoderPlan, loader: WeightLoader) -> None:
    rank, spread, groups, shapes = loader.rank, loader.capacity.spread, loader.capacity.groups, spec.cache_shapes
    for layers in plan.cache_buffers(groups):
        heads = [plan.mixers[layer].spec.cached_heads(plan.mixers[layer].shards[rank], spread) for layer in layers]
        dims = [shapes[layer].head_dim for layer in layers]
        if parts := shapes[layers[0]].parts:
            cache: Cache = LatentCache(
                [loader.backend.cache(1, width, loader.kv_dtype, vectors=1) for _, width in parts]
            )
        else:
            widest = max(len(own) * dim for own, dim in zip(heads, dims, strict=True))
            cache = loader.backend.cache(widest // min(dims), min(dims), loader.kv_dtype)
        for layer, own, dim in zip(layers, heads, dims, strict=True):
            view = cache.widened(dim) if dim > min(dims) else cache
            loader.caches[layer] = HeldCache(view, groups.group_of(layer), own, rank % spread, spread)


def _allocate_states(spec: ModelSpec, plan: DecoderPlan, loader: WeightLoader) -> None:
    shapes = spec.state_shapes
    for (layer, name), held in plan.held_states(loader.rank).items():
        state = loader.backend.state(tuple(map(total_length, held)))
        loader.states.setdefault(layer, {})[name] = HeldState(state, shapes[layer, name].sizes, held)


def _layers(spec: ModelSpec, plan: DecoderPlan, loader: WeightLoader) -> tuple[Layer, ...]:
    _allocate_caches(spec, plan, loader)
    _allocate_states(spec, plan, loader)

    def load(index: int) -> Layer:
        layer, rank = spec.layers[index], loader.rank
        mixer, feed_forward = plan.mixers.get(index), plan.feed_forwards.get(index)
        return Layer(
            residual=spec.residual,
            mixer=mixer.spec.load(loader, mixer.shards[rank], index) if mixer else None,
            feed_forward=feed_forward.spec.load(loader, feed_forward.shards[rank]) if feed_forward else None,
            norms=tuple(map(loader.norm, layer.norms)),
            output_norms=tuple(map(loader.norm, layer.output_norms)),
            residual_scale=spec.residual_scale,
            embedding_gate=layer.embedding_gate.load(loader) if layer.embedding_gate else None,
            scalar=loader.vector(layer.scalar).item() if layer.scalar else 1.0,
            only_reads=bool(mixer and mixer.spec.depends_on is not None and not mixer.spec.cache_shape),
        )

    return tuple(map(load, plan.layers))
