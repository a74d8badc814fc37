"""Tiny models whose settings GGUF can record, and whose matrices fill whole blocks."""

from support.models import tiny


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
LONGROPE = rope("longrope", short_factor=[1.0, 1.1, 1.2], long_factor=[2.0, 3.0, 4.0], partial_rotary_factor=0.75)
GEMMA3 = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0, "layer_types": None}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=256)
SCOUT = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=1.0, original_max_position_embeddings=64)
HALF = rope("default", partial_rotary_factor=0.5)
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

BASE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 1024}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
LOCAL = {"head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2}
GROUPED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
GROUPED |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7}
DELTA = BASE | HALF | {"head_dim": 32, "layer_types": [LINEAR, FULL], "linear_conv_kernel_dim": 3}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
LATENT = BASE | GROUPED | {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64, "v_head_dim": 24}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8}
# With few index heads, scores tie at 0, and either choice is right.
INDEXED = LATENT | {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 12, "first_k_dense_replace": 1}
GEMMA4 = BASE | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 5, "final_logit_softcapping": 2.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "vocab_size_per_layer_input": 101}
NEMOTRON = BASE | {"head_dim": 16, "mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 0.7}
GRANITE |= BASE | {"layer_types": [LINEAR, FULL], "shared_intermediate_size": 64, "mamba_n_heads": 2}
GRANITE |= {"mamba_d_head": 64, "mamba_n_groups": 2, "mamba_d_state": 16, "position_embedding_type": "nope"}
LFM2 = BASE | {"layer_types": ["conv", FULL]}

# By model type, and after a hyphen what else tells the case.
CASES = {
    "llama": LLAMA3 | {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "mistral": {"sliding_window": 5},
    "mixtral": {},
    "qwen2": YARN | {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True, "moe_intermediate_size": 64},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": GEMMA3 | {"query_pre_attn_scalar": 16, "num_hidden_layers": 7},
    "phi3": LONGROPE | {"hidden_size": 160, "num_attention_heads": 20, "original_max_position_embeddings": 16},
    "gpt2": {},
    "gpt_neox": {"use_parallel_residual": False},
    "bloom": {},
    "granite": {},
    "ministral3": BASE
    | {"head_dim": 16, "max_position_embeddings": 64}
    | rope(
        "yarn", factor=8.0, original_max_position_embeddings=8, mscale=1.0, mscale_all_dim=0.7, llama_4_scaling_beta=0.3
    ),
    "llama4_text": BASE
    | LOCAL
    | SCOUT
    | {
        "num_hidden_layers": 4,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 128,
        "no_rope_layer_interval": 4,
    }
    | {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "minimax_m2": BASE | LOCAL | HALF,
    "gpt_oss": BASE
    | LOCAL
    | {"sliding_window": 5, "swiglu_limit": 7.0}
    | rope("yarn", factor=4.0, original_max_position_embeddings=256, truncate=False),
    "qwen2_moe": BASE | SHARED | {"norm_topk_prob": False},
    "qwen3_next": DELTA | SHARED,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED,
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text-experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    "glm4_moe": BASE | GROUPED | HALF | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": LATENT
    | {"first_k_dense_replace": 1}
    | rope("yarn", factor=4.0, original_max_position_embeddings=256, mscale=0.7, mscale_all_dim=0.7),
    "glm4_moe_lite": LATENT | {"norm_topk_prob": False},
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED | {"indexer_types": ["full", "shared"]},
    "nemotron_h": NEMOTRON
    | GROUPED
    | {"layers_block_type": [LINEAR, "mlp", FULL, "moe"], "num_hidden_layers": 4}
    | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
    "granitemoehybrid": GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "granitemoehybrid-dense": GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "lfm2": LFM2 | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.0},
}


def tiny_case(case, **changes):
    return tiny(case.partition("-")[0], **CASES[case] | changes)


def mixed(name):
    """The type of a matrix. Those that are joined again have the same."""
    if "ffn_down" in name or "ffn_gate_exps" in name or "attn_k" in name or "ssm_out" in name:
        return "Q4_0"
    if "ffn_up_exps" in name:
        return "MXFP4"
    return "F16" if "attn_output" in name else "BF16" if "attn_v" in name else "Q8_0"
