"""Llama 4's text model: chunked attention, layers without rotation, and experts that weigh their inputs."""

from dataclasses import replace

from shardwise.backends.interface import QueryScaling, Rotary, Routing
from shardwise.errors import check_integer
from shardwise.models.families.common import Config, Unsupported, linear, mlp
from shardwise.models.families.experts import routed_experts
from shardwise.models.families.llama import attentions, layer_names, llama_like
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.interface import FeedForwardSpec
from shardwise.models.layers.router import RouterSpec
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import Stacking
from shardwise.models.weight_specs import NormSpec


def llama4(config: Config) -> ModelSpec:
    bias = config.attention_bias
    mixers = (_attention(config, *each) for each in enumerate(attentions(config, bias, bias)))
    return llama_like(config, mixers, (_feed_forward(config, *each) for each in enumerate(layer_names(config))))


def _attention(config: Config, index: int, plain: AttentionSpec) -> AttentionSpec:
    if (kind := config.layer_types[index]) == "chunked_attention":
        plain = replace(plain, chunk=check_integer("attention_chunk_size", config.attention_chunk_size, 1))
    elif kind != "full_attention":
        raise Unsupported(f"the layer type {kind!r}")
    if not config.no_rope_layers[index]:  # which, despite its name, has 1 for the layers that rotate
        scaling = QueryScaling(config.attn_scale, config.floor_scale, 1) if config.attn_temperature_tuning else None
        return replace(plain, rotary=Rotary(), query_scaling=scaling)
    rotary = replace(plain.rotary, interleaved=True)
    if not config.use_qk_norm:
        return replace(plain, rotary=rotary)
    # transformers norms after rotating, and we before. A rotation keeps the length, so only its scale has to move.
    norm = NormSpec(None, None, config.rms_norm_eps / rotary.scale**2, centered=False)
    return replace(plain, rotary=replace(rotary, scale=1.0), query_norm=norm, key_norm=norm)


def _feed_forward(config: Config, index: int, layer_name: str) -> FeedForwardSpec:
    block, inner, function = f"{layer_name}.feed_forward", config.intermediate_size, config.hidden_act
    if index not in config.moe_layers:
        return mlp(block, config.intermediate_size_mlp, function)
    routing = Routing(config.num_experts_per_tok, "sigmoid", renormalize=False, weighs_inputs=True)
    router, stacking = RouterSpec(linear(f"{block}.router"), routing), Stacking(is_saved=True, transposed=True)
    routed = routed_experts(f"{block}.experts", config.num_local_experts, inner, function, router, stacking=stacking)
    return replace(routed, shared=mlp(f"{block}.shared_expert", inner, function))
