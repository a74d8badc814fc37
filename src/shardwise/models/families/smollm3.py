"""SmolLM3: Llama in which some layers do not rotate, and some may have a sliding window."""

from shardwise.backends.interface import Rotary
from shardwise.models.families.common import Config, head_dim_of, rotary, windows_by_layer_type
from shardwise.models.families.llama import attentions, llama_like, mlps
from shardwise.models.spec import ModelSpec


def smollm3(config: Config) -> ModelSpec:
    bias, positions = config.attention_bias, rotary(config, head_dim_of(config))
    rotaries = [positions if rotates else Rotary() for rotates in config.no_rope_layers]  # despite its name
    mixers = attentions(config, bias, bias, windows_by_layer_type(config), rotaries)
    return llama_like(config, mixers, mlps(config, config.mlp_bias))
