"""LFM2: most layers have a short convolution in place of attention."""

from collections.abc import Callable

from shardwise.backends.interface import Routing
from shardwise.models.families.common import (
    Config,
    Unsupported,
    head_dim_of,
    linear,
    mlp,
    rms_norm,
    rotary,
    rotary_context_limit,
)
from shardwise.models.families.experts import MIXTRAL_PARTS, routed_experts
from shardwise.models.families.llama import layer_names
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.convolution import ConvolutionSpec
from shardwise.models.layers.interface import FeedForwardSpec, MixerSpec
from shardwise.models.layers.router import RouterSpec
from shardwise.models.layers.short_convolution import ShortConvolutionSpec
from shardwise.models.spec import LayerSpec, ModelSpec


def lfm2(config: Config) -> ModelSpec:
    inner = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        inner = int(2 * inner / 3)
        if (multiplier := config.block_ffn_dim_multiplier) is not None:
            inner = -(-int(multiplier * inner) // config.block_multiple_of) * config.block_multiple_of
    return _model(config, lambda _, module: mlp(module, inner, "silu", parts=MIXTRAL_PARTS))


def lfm2_moe(config: Config) -> ModelSpec:
    routing = Routing(config.num_experts_per_tok, "sigmoid", config.norm_topk_prob, 1e-6, config.routed_scaling_factor)

    def feed_forward(index: int, module: str) -> FeedForwardSpec:
        if index < config.num_dense_layers:
            return mlp(module, config.intermediate_size, "silu", parts=MIXTRAL_PARTS)
        router = RouterSpec(
            linear(f"{module}.gate"), routing, f"{module}.expert_bias" if config.use_expert_bias else None
        )
        count, inner = config.num_experts, config.moe_intermediate_size
        return routed_experts(f"{module}.experts", count, inner, "silu", router, MIXTRAL_PARTS)

    return _model(config, feed_forward)


def _model(config: Config, feed_forward: Callable[[int, str], FeedForwardSpec]) -> ModelSpec:
    def layer(index: int, name: str) -> LayerSpec:
        norms = tuple(rms_norm(f"{name}.{place}_norm", config.norm_eps) for place in ("operator", "ffn"))
        mixer = _mixer(config, name, config.layer_types[index])
        return LayerSpec(name, mixer, feed_forward(index, f"{name}.feed_forward"), norms)

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        context=config.max_position_embeddings,
        context_limit=rotary_context_limit(config),
        embedding="model.embed_tokens.weight",
        layers=tuple(layer(*each) for each in enumerate(layer_names(config))),
        final_norm=rms_norm("model.embedding_norm", config.norm_eps),
        head=linear("lm_head"),
        tied=config.tie_word_embeddings,
    )


def _mixer(config: Config, name: str, kind: str) -> MixerSpec:
    if kind == "conv":
        first, conv, last = (
            linear(f"{name}.conv.{part}", config.conv_bias) for part in ("in_proj", "conv", "out_proj")
        )
        convolution = ConvolutionSpec(conv.weight, conv.bias, config.hidden_size, config.conv_L_cache)
        return ShortConvolutionSpec(first, convolution, last)
    if kind != "full_attention":
        raise Unsupported(f"the layer type {kind!r}")
    return AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim_of(config),
        qkv=tuple(linear(f"{name}.self_attn.{part}_proj") for part in "qkv"),
        output=linear(f"{name}.self_attn.out_proj"),
        rotary=rotary(config, head_dim_of(config)),
        query_norm=rms_norm(f"{name}.self_attn.q_layernorm", config.norm_eps),
        key_norm=rms_norm(f"{name}.self_attn.k_layernorm", config.norm_eps),
    )
