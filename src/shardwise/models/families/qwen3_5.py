"""Qwen3.5 and Qwen3-Next: gated delta net in most layers, and gated attention in the others."""

from collections.abc import Iterable
from dataclasses import replace

from shardwise.models.families.common import Config, partial_rotary
from shardwise.models.families.experts import qwen_experts, qwen_feed_forwards
from shardwise.models.families.llama import attentions, layer_names, llama_like, mlps
from shardwise.models.families.recurrent import delta_net, is_recurrent
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.interface import FeedForwardSpec, MixerSpec
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import Stacking
from shardwise.models.weight_specs import NormSpec


def qwen3_5(config: Config) -> ModelSpec:
    return _describe(config, mlps(config))


def qwen3_5_moe(config: Config) -> ModelSpec:
    blocks, stacking = (f"{name}.mlp" for name in layer_names(config)), Stacking(is_saved=True)
    return _describe(config, (qwen_experts(config, block, renormalize=True, stacking=stacking) for block in blocks))


def qwen3_next(config: Config) -> ModelSpec:
    return _describe(config, qwen_feed_forwards(config, config.norm_topk_prob), is_interleaved=True)


def _describe(config: Config, feed_forwards: Iterable[FeedForwardSpec], is_interleaved: bool = False) -> ModelSpec:
    def mixer(name: str, kind: str, plain: AttentionSpec) -> MixerSpec:
        if is_recurrent(kind):
            return delta_net(config, f"{name}.linear_attn", is_interleaved)
        return replace(plain, gated=True, query_norm=_offset(plain.query_norm), key_norm=_offset(plain.key_norm))

    names, bias = layer_names(config), config.attention_bias
    plain = attentions(config, bias, bias, rotaries=[partial_rotary(config)] * len(names), head_norms=True)
    spec = llama_like(config, map(mixer, names, config.layer_types, plain), feed_forwards)
    layers = (replace(layer, norms=tuple(map(_offset, layer.norms))) for layer in spec.layers)
    return replace(spec, layers=tuple(layers), final_norm=_offset(spec.final_norm))


def _offset(norm: NormSpec | None) -> NormSpec:
    """All the norms but the delta net's store their weights less 1."""
    assert norm
    return replace(norm, weight_offset=1.0)
