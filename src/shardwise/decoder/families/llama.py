"""Llama, and the families that are Llama with a few changes: Mistral, Mixtral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import replace

from shardwise.decoder.description import AttentionSpec, Description, LayerSpec, MlpSpec
from shardwise.decoder.families.parts import Config, activation, linear, rms_norm, rotary, rotary_context_limit
from shardwise.errors import ShardwiseError


def llama(config: Config) -> Description:
    bias = config.attention_bias
    return _describe(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: Config) -> Description:
    return _describe(config, windows=[config.sliding_window] * config.num_hidden_layers)


def ministral(config: Config) -> Description:
    return _describe(config, windows=_windows_by_layer_type(config))


def qwen2(config: Config) -> Description:
    return _describe(config, qkv_bias=True, windows=_windows_by_layer_type(config))


def qwen3(config: Config) -> Description:
    bias, windows = config.attention_bias, _windows_by_layer_type(config)
    return _describe(config, qkv_bias=bias, output_bias=bias, windows=windows, head_norms=True)


def mixtral(config: Config) -> Description:
    if not 1 <= config.num_experts_per_tok <= config.num_local_experts:
        raise ShardwiseError(
            f"num_experts_per_tok is {config.num_experts_per_tok}, with {config.num_local_experts} experts."
        )

    def with_experts(layer: LayerSpec) -> LayerSpec:
        block = f"{layer.name}.block_sparse_moe"
        experts = [f"{block}.experts.{index}" for index in range(config.num_local_experts)]
        return replace(
            layer,
            router=linear(f"{block}.gate"),
            mlps=tuple(MlpSpec(linear(f"{e}.w3"), linear(f"{e}.w2"), gate=linear(f"{e}.w1")) for e in experts),
            activation=activation(f"{block}.experts.act_fn", config.hidden_act),
        )

    dense = mistral(config)
    return replace(
        dense,
        layers=tuple(map(with_experts, dense.layers)),
        experts_per_token=config.num_experts_per_tok,
        renames=((".mlp.", ".block_sparse_moe."),),
    )


def _windows_by_layer_type(config: Config) -> list[int | None]:
    windows = {"full_attention": None}
    if config.sliding_window is not None:
        windows["sliding_attention"] = config.sliding_window
    for kind in config.layer_types:
        if kind not in windows:
            raise ShardwiseError(f"layer_types has {kind!r}, but this config allows only {', '.join(windows)}.")
    return [windows[kind] for kind in config.layer_types]


def _describe(
    config: Config,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    windows: Sequence[int | None] = (),
    head_norms: bool = False,
) -> Description:
    epsilon = config.rms_norm_eps
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def layer(index: int) -> LayerSpec:
        name = f"model.layers.{index}"
        attention = AttentionSpec(
            qkv=tuple(linear(f"{name}.self_attn.{part}_proj", qkv_bias) for part in "qkv"),
            output=linear(f"{name}.self_attn.o_proj", output_bias),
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
            activation=activation(f"{name}.mlp.act_fn", config.hidden_act),
        )

    return Description(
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
        rotary=rotary(config, head_dim),
    )
