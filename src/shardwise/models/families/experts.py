"""Mixtral and Qwen3-MoE: Llama with a router and experts in place of the MLP."""

from dataclasses import replace

from shardwise.errors import check_integer
from shardwise.models.families.common import Config, activation, linear
from shardwise.models.families.llama import llama_like, mistral
from shardwise.models.spec import LayerSpec, MlpSpec, ModelSpec


def mixtral(config: Config) -> ModelSpec:
    dense = replace(mistral(config), expert_names=("w1", "w3", "w2"), renames=((".mlp.", ".block_sparse_moe."),))
    layers = tuple(_with_experts(config, dense, layer, "block_sparse_moe") for layer in dense.layers)
    return replace(dense, layers=layers, experts_per_token=config.num_experts_per_tok)


def qwen3_moe(config: Config) -> ModelSpec:
    bias, windows = config.attention_bias, [config.sliding_window] * config.num_hidden_layers
    dense = llama_like(config, qkv_bias=bias, output_bias=bias, windows=windows, head_norms=True)
    inner = check_integer("moe_intermediate_size", config.moe_intermediate_size, 1)

    def layer(index: int, plain: LayerSpec) -> LayerSpec:
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return plain
        return replace(_with_experts(config, dense, plain, "mlp"), inner=inner)

    return replace(
        dense,
        layers=tuple(layer(*each) for each in enumerate(dense.layers)),
        experts_per_token=config.num_experts_per_tok,
        renormalize_experts=config.norm_topk_prob,
    )


def _with_experts(config: Config, model: ModelSpec, layer: LayerSpec, block: str) -> LayerSpec:
    check_integer("num_experts_per_tok", config.num_experts_per_tok, 1, config.num_experts)
    experts = f"{layer.name}.{block}.experts"

    def expert(index: int) -> MlpSpec:
        gate, up, down = (linear(f"{experts}.{index}.{name}") for name in model.expert_names)
        return MlpSpec(up, down, gate)

    return replace(
        layer,
        router=linear(f"{layer.name}.{block}.gate"),
        mlps=tuple(map(expert, range(config.num_experts))),
        activation=activation(f"{experts}.act_fn", config.hidden_act),
    )
