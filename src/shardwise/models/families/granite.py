"""Granite: Llama with multipliers on the embeddings, the attention scores, the residual branches and the logits."""

from dataclasses import replace

from shardwise.models.families.common import Config
from shardwise.models.families.llama import attentions, llama_like, mlps
from shardwise.models.spec import ModelSpec


def granite(config: Config) -> ModelSpec:
    bias = config.attention_bias
    mixers = [replace(each, scale=config.attention_multiplier) for each in attentions(config, bias, bias)]
    return replace(
        llama_like(config, mixers, mlps(config, config.mlp_bias)),
        input_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
