"""The metadata that llama.cpp's converter writes for a config."""

import re

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_ARCHITECTURES = {
    **dict.fromkeys(["mistral", "mixtral"], "llama"),
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], "deepseek2"),
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "minimax_m2": "minimax-m2",
    "ministral3": "mistral3",
    "nemotron_h": "nemotron_h_moe",
}
# Each key has the first of these settings that the config has.
_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size_mlp intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "moe_latent_size": "moe_latent_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm.state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "ssm.inner_size": "linear_value_head_dim mamba_d_head mamba_head_dim",  # times the heads, below
    "use_parallel_residual": "use_parallel_residual",
}


def architecture_of(config):
    return _ARCHITECTURES.get(config.model_type, re.sub("_text|_", "", config.model_type))


def keys_of(config):
    """Without the architecture before them. Also the tensors that stand for settings."""
    family, stated = config.model_type, config.to_dict()

    def setting(name):
        return stated[name] if name in stated else getattr(config, name, None)

    found = {key: [each for each in map(setting, names.split()) if each is not None] for key, names in _KEYS.items()}
    keys = {key: values[0] for key, values in found.items() if values}
    if "ssm.inner_size" in keys:
        keys["ssm.inner_size"] *= keys["ssm.time_step_rank"]
    if setting("n_group"):
        keys |= {"expert_gating_func": 2} | ({"expert_weights_norm": True} if config.norm_topk_prob else {})
    if setting("kv_lora_rank"):
        keys["attention.value_length"], keys["attention.head_count_kv"] = config.kv_lora_rank, 1
        keys["attention.key_length"] = config.kv_lora_rank + config.qk_rope_head_dim
        keys["leading_dense_block_count"] = keys.get("leading_dense_block_count", 1)
    if family == "glm_moe_dsa":
        keys["attention.indexer.types"] = [each == "full" for each in config.indexer_types]
    if family in ("gpt_oss", "llama4_text", "minimax_m2"):
        keys["expert_feed_forward_length"] = config.intermediate_size
    if family in ("lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h"):
        heads = config.num_key_value_heads
        keys["attention.head_count_kv"] = [heads * (each == "full_attention") for each in config.layer_types]
    if family == "granitemoehybrid":
        keys["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    positions, tensors = _gemma4(config, stated) if family == "gemma4_text" else _positions(config)
    return {"context_length": 64} | keys | positions, tensors


def _positions(config):
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return {}, {}
    keys, tensors = {}, {}
    if "full_attention" in rope:
        keys["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width, kind = int(head_dim * rope.get("partial_rotary_factor", 1)), rope["rope_type"]
    keys |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": width}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "mscale_all_dim" in rope:
        tenth = 1 if config.model_type == "ministral3" else 0.1
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] * tenth
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        tensors["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS[kind](config)[0]).numpy()
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS[kind](config)[1]
        tensors = {f"rope_factors_{each}.weight": np.float32(rope[f"{each}_factor"]) for each in ("long", "short")}
    return keys, tensors


def _gemma4(config, stated):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    rope, wide, own = config.rope_parameters, layers[-1].head_dim, len(layers) - config.num_kv_shared_layers
    keys = {
        "attention.sliding_window_pattern": [each == "sliding_attention" for each in config.layer_types],
        "attention.head_count_kv": [each.num_key_value_heads for each in layers],
        "attention.key_length": wide,
        "attention.key_length_swa": stated["head_dim"],
        "feed_forward_length": [
            config.intermediate_size * (1 + (config.use_double_wide_mlp and index >= own))
            for index in range(len(layers))
        ],
        "rope.freq_base": rope["full_attention"]["rope_theta"],
        "rope.freq_base_swa": rope["sliding_attention"]["rope_theta"],
    }
    rotates = np.arange(wide // 2) < wide * rope["full_attention"]["partial_rotary_factor"] // 2
    return keys, {"rope_freqs.weight": np.where(rotates, 1, 1e30).astype(np.float32)}
