"""Phi-3: Llama with fused projections, a partly rotated head, and LongRoPE."""

from dataclasses import replace

from shardwise.models.families.common import Config, activation, head_dim_of, linear, rotary
from shardwise.models.families.llama import attentions, layer_names, llama_like
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import ModelSpec


def phi3(config: Config) -> ModelSpec:
    def attention(name: str, plain: AttentionSpec) -> AttentionSpec:
        return replace(plain, qkv=(linear(f"{name}.self_attn.qkv_proj"),))

    def mlp(name: str) -> MlpSpec:
        gate, up = (replace(linear(f"{name}.mlp.gate_up_proj"), half=half) for half in (0, 1))
        act = activation(f"{name}.mlp.activation_fn", config.hidden_act)
        return MlpSpec(config.intermediate_size, act, up, linear(f"{name}.mlp.down_proj"), gate)

    rotated = int(head_dim_of(config) * config.rope_parameters.get("partial_rotary_factor", 1.0))
    positions, names = rotary(config, rotated, kinds=("default", "longrope")), layer_names(config)
    plain = attentions(config, windows=[config.sliding_window] * len(names), rotaries=[positions] * len(names))
    return llama_like(config, map(attention, names, plain), map(mlp, names))
