"""GLM-4.5 and its successors: DeepSeek's experts, and attention that rotates a part of each head."""

from shardwise.models.families.common import Config, partial_rotary
from shardwise.models.families.experts import deepseek_feed_forward
from shardwise.models.families.llama import attentions, layer_names, llama_like
from shardwise.models.spec import ModelSpec


def glm4_moe(config: Config) -> ModelSpec:
    rotaries = [partial_rotary(config)] * config.num_hidden_layers
    mixers = attentions(config, config.attention_bias, rotaries=rotaries, head_norms=config.use_qk_norm)
    feed_forwards = (
        deepseek_feed_forward(config, name, is_dense=index < config.first_k_dense_replace)
        for index, name in enumerate(layer_names(config))
    )
    return llama_like(config, mixers, feed_forwards)
