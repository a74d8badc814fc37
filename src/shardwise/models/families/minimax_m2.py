"""MiniMax-M2: Mixtral with a sigmoid router, and with norms over all the queries and over all the keys."""

from dataclasses import replace

from shardwise.backends.interface import Routing
from shardwise.models.families.common import Config, linear, partial_rotary
from shardwise.models.families.experts import MIXTRAL_PARTS, MIXTRAL_RENAMES, routed_experts
from shardwise.models.families.llama import attentions, layer_names, llama_like
from shardwise.models.layers.experts import ExpertsSpec
from shardwise.models.layers.router import RouterSpec
from shardwise.models.spec import ModelSpec


def minimax_m2(config: Config) -> ModelSpec:
    def experts(block: str) -> ExpertsSpec:
        routing = Routing(config.num_experts_per_tok, "sigmoid")
        router = RouterSpec(linear(f"{block}.gate"), routing, f"{block}.e_score_correction_bias")
        count, inner = config.num_local_experts, config.intermediate_size
        return routed_experts(f"{block}.experts", count, inner, config.hidden_act, router, MIXTRAL_PARTS)

    rotaries = [partial_rotary(config)] * config.num_hidden_layers
    mixers = (replace(each, norms_span_heads=True) for each in attentions(config, rotaries=rotaries, head_norms=True))
    routed = (experts(f"{name}.block_sparse_moe") for name in layer_names(config))
    return replace(llama_like(config, mixers, routed), renames=MIXTRAL_RENAMES)
