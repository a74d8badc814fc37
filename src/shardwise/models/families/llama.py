"""Llama, and the families that are Llama with a few changes: Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence

from shardwise.backends.interface import Rotary
from shardwise.models.families.common import (
    Config,
    activation,
    head_dim_of,
    linear,
    rms_norm,
    rotary,
    rotary_context_limit,
    windows_by_layer_type,
)
from shardwise.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec


def llama(config: Config) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: Config) -> ModelSpec:
    return llama_like(config, windows=[config.sliding_window] * config.num_hidden_layers)


def ministral(config: Config) -> ModelSpec:
    return llama_like(config, windows=windows_by_layer_type(config))


def qwen2(config: Config) -> ModelSpec:
    return llama_like(config, qkv_bias=True, windows=windows_by_layer_type(config))


def qwen3(config: Config) -> ModelSpec:
    bias, windows = config.attention_bias, windows_by_layer_type(config)
    return llama_like(config, qkv_bias=bias, output_bias=bias, windows=windows, head_norms=True)


def llama_like(
    config: Config,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    windows: Sequence[int | None] = (),
    head_norms: bool = False,
    rotaries: Sequence[Rotary] = (),
    function: str | None = None,
) -> ModelSpec:
    """`windows` and `rotaries` are by layer. `function` is the activation, if that is not the config's hidden_act."""
    epsilon, head_dim = config.rms_norm_eps, head_dim_of(config)
    rotaries = rotaries or [rotary(config, head_dim)] * config.num_hidden_layers

    def layer(index: int) -> LayerSpec:
        name = f"model.layers.{index}"
        attention = AttentionSpec(
            qkv=tuple(linear(f"{name}.self_attn.{part}_proj", qkv_bias) for part in "qkv"),
            output=linear(f"{name}.self_attn.o_proj", output_bias),
            rotary=rotaries[index],
            window=windows[index] if windows else None,
            query_norm=rms_norm(f"{name}.self_attn.q_norm", epsilon) if head_norms else None,
            key_norm=rms_norm(f"{name}.self_attn.k_norm", epsilon) if head_norms else None,
        )
        up, down, gate = (linear(f"{name}.mlp.{part}_proj", mlp_bias) for part in ("up", "down", "gate"))
        return LayerSpec(
            name=name,
            attention_norm=rms_norm(f"{name}.input_layernorm", epsilon),
            attention=attention,
            mlp_norm=rms_norm(f"{name}.post_attention_layernorm", epsilon),
            mlps=(MlpSpec(up, down, gate),),
            activation=activation(f"{name}.mlp.act_fn", function or config.hidden_act),
        )

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context=config.max_position_embeddings,
        context_limit=rotary_context_limit(config),
        embedding="model.embed_tokens.weight",
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=rms_norm("model.norm", epsilon),
        head=linear("lm_head"),
        tied=config.tie_word_embeddings,
    )
