"""Gemma 2 and 3: norms on both sides of each block, with weights stored less 1; scaled embeddings; soft caps."""

from collections.abc import Sequence
from dataclasses import replace

from shardwise.backends.interface import Rotary
from shardwise.models.families.common import Config, rms_norm, rotary, windows_by_layer_type
from shardwise.models.families.llama import attentions, layer_names, llama_like, mlps
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.spec import LayerSpec, ModelSpec
from shardwise.models.weight_specs import NormSpec


def gemma2(config: Config) -> ModelSpec:
    return _describe(config, soft_cap=config.attn_logit_softcapping)


def gemma3(config: Config) -> ModelSpec:
    # Its config has attn_logit_softcapping too, but transformers does not apply that.
    rotaries = {kind: rotary(config, config.head_dim, kind) for kind in set(config.layer_types)}
    return _describe(config, head_norms=True, rotaries=[rotaries[kind] for kind in config.layer_types])


def _describe(
    config: Config, soft_cap: float | None = None, head_norms: bool = False, rotaries: Sequence[Rotary] = ()
) -> ModelSpec:
    def norm(module: str) -> NormSpec:
        return replace(rms_norm(module, config.rms_norm_eps), weight_offset=1.0)

    def attention(name: str, plain: AttentionSpec) -> AttentionSpec:
        return replace(
            plain,
            scale=config.query_pre_attn_scalar**-0.5,
            soft_cap=soft_cap,
            query_norm=norm(f"{name}.self_attn.q_norm") if head_norms else None,
            key_norm=norm(f"{name}.self_attn.k_norm") if head_norms else None,
        )

    def layer(plain: LayerSpec) -> LayerSpec:
        name = plain.name
        return replace(
            plain,
            norms=(norm(f"{name}.input_layernorm"), norm(f"{name}.pre_feedforward_layernorm")),
            output_norms=(norm(f"{name}.post_attention_layernorm"), norm(f"{name}.post_feedforward_layernorm")),
        )

    bias, windows = config.attention_bias, windows_by_layer_type(config)
    mixers = map(attention, layer_names(config), attentions(config, bias, bias, windows, rotaries))
    plain = llama_like(config, mixers, mlps(config, function=config.hidden_activation))
    return replace(
        plain,
        layers=tuple(map(layer, plain.layers)),
        final_norm=norm("model.norm"),
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
    )
