"""Gemma 4: two head sizes, and by variant, per-layer embeddings, shared caches, keys as values, or experts."""

from dataclasses import replace

from shardwise.backends.interface import Routing
from shardwise.errors import ShardwiseError, check_integer
from shardwise.models.families.common import (
    ROPE_TYPES,
    Config,
    Unsupported,
    activation,
    linear,
    mlp,
    rms_norm,
    rotary,
    windows_by_layer_type,
)
from shardwise.models.families.experts import routed_experts
from shardwise.models.families.llama import layer_names, llama_like
from shardwise.models.layers.attention import AttentionSpec, SharedCache
from shardwise.models.layers.interface import FeedForwardSpec
from shardwise.models.layers.mlp_and_experts import MlpAndExpertsSpec
from shardwise.models.layers.per_layer_embeddings import EmbeddingGateSpec, PerLayerEmbeddingsSpec
from shardwise.models.layers.router import RouterSpec
from shardwise.models.spec import LayerSpec, ModelSpec
from shardwise.models.stacks import Stacking
from shardwise.models.weight_specs import NormSpec


def gemma4(config: Config) -> ModelSpec:
    names, epsilon, embeddings = layer_names(config), config.rms_norm_eps, _per_layer_embeddings(config)
    storing = len(names) - check_integer("num_kv_shared_layers", config.num_kv_shared_layers, 0, len(names) - 1)
    feed_forwards = (_feed_forward(config, name, index >= storing) for index, name in enumerate(names))
    plain = llama_like(config, _attentions(config, storing), feed_forwards)

    def gate(name: str, width: int) -> EmbeddingGateSpec:
        inward, outward = (linear(f"{name}.per_layer_{part}") for part in ("input_gate", "projection"))
        act = activation(f"{name}.act_fn", config.hidden_activation)
        return EmbeddingGateSpec(width, act, inward, outward, rms_norm(f"{name}.post_per_layer_input_norm", epsilon))

    def layer(plain: LayerSpec) -> LayerSpec:
        places = ("input", "pre_feedforward", "post_attention", "post_feedforward")
        norms = tuple(rms_norm(f"{plain.name}.{place}_layernorm", epsilon) for place in places)
        return replace(
            plain,
            norms=norms[:2],
            output_norms=norms[2:],
            embedding_gate=gate(plain.name, embeddings.width) if embeddings else None,
            scalar=f"{plain.name}.layer_scalar",
        )

    idle = ("k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight")
    return replace(
        plain,
        layers=tuple(map(layer, plain.layers)),
        per_layer_embeddings=embeddings,
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
        unused=tuple(f"{name}.self_attn.{each}" for name in names[storing:] for each in idle),
    )


def _attentions(config: Config, storing: int) -> list[AttentionSpec]:
    """Each layer after the first `storing` reads the cache of the last of those that has its type."""
    kinds, windows, epsilon = config.layer_types, windows_by_layer_type(config), config.rms_norm_eps
    if others := (config.per_layer_attributes or set()) - {"head_dim", "num_key_value_heads"}:
        raise Unsupported(f"a per_layer_config with {min(others)}")
    sizes = {kind: config.per_layer_config[kind] for kind in set(kinds)}
    rope_types = (*ROPE_TYPES, "proportional")
    rotaries = {kind: rotary(each, each.head_dim, kind, rope_types) for kind, each in sizes.items()}
    sources = {kind: index for index, kind in enumerate(kinds[:storing])}
    if lacking := sizes.keys() - sources.keys():
        raise ShardwiseError(f"The config's num_kv_shared_layers leaves no {min(lacking)} layer with a cache.")
    mixers: list[AttentionSpec] = []
    for index, (layer, kind) in enumerate(zip(layer_names(config), kinds, strict=True)):
        name, stores = f"{layer}.self_attn", index < storing
        parts = "q" if not stores else "qk" if config.attention_k_eq_v and kind == "full_attention" else "qkv"
        mixer = AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=sizes[kind].num_key_value_heads,
            head_dim=sizes[kind].head_dim,
            qkv=tuple(linear(f"{name}.{part}_proj", config.attention_bias) for part in parts),
            output=linear(f"{name}.o_proj", config.attention_bias),
            scale=1.0,
            rotary=rotaries[kind],
            window=windows[index],
            two_way=kind == "sliding_attention" and config.use_bidirectional_attention == "vision",
            query_norm=rms_norm(f"{name}.q_norm", epsilon),
            key_norm=rms_norm(f"{name}.k_norm", epsilon) if stores else None,
            value_norm=NormSpec(None, None, epsilon, centered=False) if stores else None,
            keys_as_values=parts == "qk",
            shared_cache=None if stores else SharedCache(sources[kind], mixers[sources[kind]].output),
        )
        mixers.append(mixer)
    return mixers


def _feed_forward(config: Config, name: str, shares_cache: bool) -> FeedForwardSpec:
    epsilon, function = config.rms_norm_eps, config.hidden_activation
    inner = config.intermediate_size * (2 if config.use_double_wide_mlp and shares_cache else 1)
    dense = mlp(f"{name}.mlp", inner, function)
    if not getattr(config, "enable_moe_block", False):
        return dense
    count = check_integer("num_experts", config.num_experts, 1)
    routing = Routing(check_integer("top_k_experts", config.top_k_experts, 1, count))
    router = RouterSpec(linear(f"{name}.router.proj"), routing, expert_scales=f"{name}.router.per_expert_scale")
    stacking = Stacking(is_saved=True)
    return MlpAndExpertsSpec(
        mlp=dense,
        experts=routed_experts(
            f"{name}.experts", count, config.moe_intermediate_size, function, router, stacking=stacking
        ),
        router_norm=NormSpec(f"{name}.router.scale", None, epsilon, centered=False),
        experts_norm=rms_norm(f"{name}.pre_feedforward_layernorm_2", epsilon),
        output_norms=tuple(rms_norm(f"{name}.post_feedforward_layernorm_{part}", epsilon) for part in (1, 2)),
    )


def _per_layer_embeddings(config: Config) -> PerLayerEmbeddingsSpec | None:
    if config.model_type != "gemma4_text" or not config.hidden_size_per_layer_input:
        return None
    if config.vocab_size_per_layer_input != config.vocab_size:
        raise Unsupported("a vocab_size_per_layer_input other than the vocab_size")
    return PerLayerEmbeddingsSpec(
        table="model.embed_tokens_per_layer.weight",
        image_id=config.pad_token_id or 0,
        width=check_integer("hidden_size_per_layer_input", config.hidden_size_per_layer_input, 1),
        layers=config.num_hidden_layers,
        projection=linear("model.per_layer_model_projection"),
        norm=rms_norm("model.per_layer_projection_norm", config.rms_norm_eps),
    )
