"""Phi-3: Llama with fused projections, a partly rotated head, and LongRoPE."""

from dataclasses import replace

from shardwise.models.families.common import Config, activation, head_dim_of, linear, rotary
from shardwise.models.families.llama import llama_like
from shardwise.models.spec import LayerSpec, MlpSpec, ModelSpec


def phi3(config: Config) -> ModelSpec:
    def layer(plain: LayerSpec) -> LayerSpec:
        gate, up = (replace(linear(f"{plain.name}.mlp.gate_up_proj"), half=half) for half in (0, 1))
        return replace(
            plain,
            attention=replace(plain.attention, qkv=(linear(f"{plain.name}.self_attn.qkv_proj"),)),
            mlps=(MlpSpec(up, plain.mlps[0].down, gate),),
            activation=activation(f"{plain.name}.mlp.activation_fn", config.hidden_act),
        )

    rotated = int(head_dim_of(config) * config.rope_parameters.get("partial_rotary_factor", 1.0))
    positions, count = rotary(config, rotated, kinds=("default", "longrope")), config.num_hidden_layers
    plain = llama_like(config, windows=[config.sliding_window] * count, rotaries=[positions] * count)
    return replace(plain, layers=tuple(map(layer, plain.layers)))
