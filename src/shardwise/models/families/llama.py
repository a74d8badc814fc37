"""Llama, and the families that are Llama with a few changes: Mistral, Qwen2 and Qwen3."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from shardwise.backends.interface import QueryScaling, Rotary
from shardwise.models.families.common import (
    Config,
    head_dim_of,
    linear,
    mlp,
    rms_norm,
    rotary,
    rotary_context_limit,
    windows_by_layer_type,
)
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.interface import FeedForwardSpec, MixerSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import LayerSpec, ModelSpec


def llama(config: Config) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(config, attentions(config, bias, bias), mlps(config, config.mlp_bias))


def mistral(config: Config) -> ModelSpec:
    windows = [config.sliding_window] * config.num_hidden_layers
    return llama_like(config, attentions(config, windows=windows), mlps(config))


def ministral(config: Config) -> ModelSpec:
    return llama_like(config, attentions(config, windows=windows_by_layer_type(config)), mlps(config))


def ministral3(config: Config) -> ModelSpec:
    mixers = attentions(config, windows=[config.sliding_window] * config.num_hidden_layers)
    rope = config.rope_parameters
    if factor := rope.get("llama_4_scaling_beta"):
        scaling = QueryScaling(float(factor), rope["original_max_position_embeddings"])
        mixers = [replace(each, query_scaling=scaling) for each in mixers]
    return llama_like(config, mixers, mlps(config))


def qwen2(config: Config) -> ModelSpec:
    return llama_like(config, attentions(config, qkv_bias=True, windows=windows_by_layer_type(config)), mlps(config))


def qwen3(config: Config) -> ModelSpec:
    bias, windows = config.attention_bias, windows_by_layer_type(config)
    return llama_like(config, attentions(config, bias, bias, windows, head_norms=True), mlps(config))


def layer_names(config: Config) -> list[str]:
    return [f"model.layers.{index}" for index in range(config.num_hidden_layers)]


def attentions(
    config: Config,
    qkv_bias: bool = False,
    output_bias: bool = False,
    windows: Sequence[int | None] = (),
    rotaries: Sequence[Rotary] = (),
    head_norms: bool = False,
) -> list[AttentionSpec]:
    """One for each layer, as `windows` and `rotaries` have."""
    epsilon, head_dim = config.rms_norm_eps, head_dim_of(config)
    rotaries = rotaries or [rotary(config, head_dim)] * config.num_hidden_layers
    return [
        AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            qkv=tuple(linear(f"{name}.self_attn.{part}_proj", qkv_bias) for part in "qkv"),
            output=linear(f"{name}.self_attn.o_proj", output_bias),
            rotary=rotaries[index],
            window=windows[index] if windows else None,
            query_norm=rms_norm(f"{name}.self_attn.q_norm", epsilon) if head_norms else None,
            key_norm=rms_norm(f"{name}.self_attn.k_norm", epsilon) if head_norms else None,
        )
        for index, name in enumerate(layer_names(config))
    ]


def mlps(config: Config, bias: bool = False, function: str | None = None) -> list[MlpSpec]:
    """One for each layer. `function` is the activation, if that is not the config's hidden_act."""
    function = function or config.hidden_act
    return [mlp(f"{name}.mlp", config.intermediate_size, function, bias) for name in layer_names(config)]


def llama_like(config: Config, mixers: Iterable[MixerSpec], feed_forwards: Iterable[FeedForwardSpec]) -> ModelSpec:
    """Llama's tables and norms, around one mixer and one feed-forward for each layer."""
    epsilon = config.rms_norm_eps

    def layer(name: str, mixer: MixerSpec, feed_forward: FeedForwardSpec) -> LayerSpec:
        norms = (rms_norm(f"{name}.{place}_layernorm", epsilon) for place in ("input", "post_attention"))
        return LayerSpec(name, mixer, feed_forward, tuple(norms))

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        context=config.max_position_embeddings,
        context_limit=rotary_context_limit(config),
        embedding="model.embed_tokens.weight",
        layers=tuple(map(layer, layer_names(config), mixers, feed_forwards)),
        final_norm=rms_norm("model.norm", epsilon),
        head=linear("lm_head"),
        tied=getattr(config, "tie_word_embeddings", False),
    )
