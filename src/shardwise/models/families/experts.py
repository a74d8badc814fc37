"""Mixtral and Qwen3-MoE: Llama with a router and experts in place of the MLP."""

from dataclasses import replace

from shardwise.errors import check_integer
from shardwise.models.families.common import Config, activation, linear
from shardwise.models.families.llama import attentions, layer_names, llama_like, mlps
from shardwise.models.layers.experts import ExpertsSpec
from shardwise.models.layers.interface import FeedForwardSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import ModelSpec


def mixtral(config: Config) -> ModelSpec:
    mixers = attentions(config, windows=[config.sliding_window] * config.num_hidden_layers)
    blocks = (f"{name}.block_sparse_moe" for name in layer_names(config))
    routed = (_experts(config, block, config.intermediate_size, ("w3", "w2", "w1")) for block in blocks)
    return replace(llama_like(config, mixers, routed), renames=((".mlp.", ".block_sparse_moe."),))


def qwen3_moe(config: Config) -> ModelSpec:
    bias, windows = config.attention_bias, [config.sliding_window] * config.num_hidden_layers
    inner, names = check_integer("moe_intermediate_size", config.moe_intermediate_size, 1), layer_names(config)

    def feed_forward(index: int, dense: MlpSpec) -> FeedForwardSpec:
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return dense
        routed = _experts(config, f"{names[index]}.mlp", inner, ("up_proj", "down_proj", "gate_proj"))
        return replace(routed, renormalize=config.norm_topk_prob)

    mixers = attentions(config, bias, bias, windows, head_norms=True)
    return llama_like(config, mixers, (feed_forward(*each) for each in enumerate(mlps(config))))


def _experts(config: Config, block: str, inner: int, up_down_gate: tuple[str, str, str]) -> ExpertsSpec:
    per_token = check_integer("num_experts_per_tok", config.num_experts_per_tok, 1, config.num_experts)
    name = f"{block}.experts"
    act = activation(f"{name}.act_fn", config.hidden_act)

    def expert(index: int) -> MlpSpec:
        return MlpSpec(inner, act, *(linear(f"{name}.{index}.{each}") for each in up_down_gate))

    return ExpertsSpec(name, tuple(map(expert, range(config.num_experts))), linear(f"{block}.gate"), per_token)
