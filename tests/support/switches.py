"""Configs of the optimized families that turn on each of their switches."""


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=256)
GEMMA3 = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 900.0, "rope_local_base_freq": 50.0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 37}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True}
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
MSCALE = rope("yarn", factor=4.0, original_max_position_embeddings=256, mscale=1.5, mscale_all_dim=3.0)
MAMBA_BIASES = {"mamba_proj_bias": True, "mamba_conv_bias": False}
SWITCHES = {
    "llama-biases-llama3": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1} | LLAMA3),
    "llama-tied-linear": ("llama", {"tie_word_embeddings": True, "head_dim": 10} | rope("linear", factor=3.0)),
    "llama-yarn": ("llama", YARN),
    "mistral-window": ("mistral", {"sliding_window": 8, "head_dim": 32}),
    "ministral3-window": ("ministral3", {"sliding_window": 6, "tie_word_embeddings": True}),
    "mixtral-window": ("mixtral", {"sliding_window": 5, "num_experts_per_tok": 3, "hidden_act": "prelu"}),
    "qwen2-window": ("qwen2", SLIDING | {"tie_word_embeddings": True}),
    "qwen2-window-off": ("qwen2", SLIDING | {"use_sliding_window": False}),
    "qwen3-window-bias": ("qwen3", SLIDING | {"attention_bias": True} | YARN),
    "qwen3-moe-mixed": ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "attention_bias": True}),
    "qwen3-moe-window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 6, "mlp_only_layers": [1]}),
    "qwen2-moe-mixed": ("qwen2_moe", SLIDING | {"norm_topk_prob": True, "mlp_only_layers": [0], "qkv_bias": False}),
    "glm4-moe-norms": (
        "glm4_moe",
        {"use_qk_norm": True, "attention_bias": True, "head_dim": 24, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "glm4-moe-unshared": ("glm4_moe", {"n_shared_experts": 0, "first_k_dense_replace": 0, "topk_group": 3} | YARN),
    "minimax-m2-one-kv-head": ("minimax_m2", {"num_key_value_heads": 1, "tie_word_embeddings": True} | YARN),
    "gpt-oss-unbiased": ("gpt_oss", {"attention_bias": False, "swiglu_alpha": 0.5, "intermediate_size": 1}),
    "llama4-yarn": ("llama4_text", {"rms_norm_eps": 0.3, "attention_bias": True, "moe_layers": [0]} | YARN),
    "llama4-bare": (
        "llama4_text",
        {"use_qk_norm": False, "attn_temperature_tuning": False, "attention_chunk_size": None} | LLAMA3,
    ),
    "gemma2-uncapped": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
    ),
    "gemma3-scaled": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 1.0}),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4-biases": ("gemma4_text", {"attention_bias": True, "tie_word_embeddings": False, "rms_norm_eps": 0.1}),
    "gemma4-odd-heads": ("gemma4_unified_text", {"global_head_dim": 16, "num_global_key_value_heads": 4}),
    "phi3-partial": ("phi3", {"sliding_window": 7, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "gpt2-odd-heads": ("gpt2", {"n_embd": 40, "n_head": 5, "n_inner": None, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
    "gptj-tied": ("gptj", {"tie_word_embeddings": True, "rotary_dim": 16, "n_inner": None}),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    "neox-scaled": ("gpt_neox", {"tie_word_embeddings": True} | rope("linear", factor=2.0, partial_rotary_factor=0.5)),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 24}),
    "opt-bare": ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    "opt-no-final-norm": ("opt", {"_remove_final_layer_norm": True, "tie_word_embeddings": False}),
    "bloom-six-heads": ("bloom", {"hidden_size": 48, "n_head": 6, "apply_residual_connection_post_layernorm": True}),
    "bloom-slow-but-exact": ("bloom", {"slow_but_exact": True, "pretraining_tp": 2, "tie_word_embeddings": False}),
    "lfm2-biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False} | YARN),
    "lfm2-no-attention": ("lfm2", {"layer_types": ["conv"] * 3, "tie_word_embeddings": True, "norm_eps": 0.1}),
    "lfm2-moe-plain": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.5}),
    "smollm3-window": ("smollm3", {"use_sliding_window": True, "sliding_window": 6, "no_rope_layers": [0, 1]} | YARN),
    "smollm3-biases": ("smollm3", {"attention_bias": True, "mlp_bias": True, "sliding_window": 6, "head_dim": 10}),
    "deepseek-yarn": ("deepseek_v3", {"attention_bias": True, "rope_interleave": False, "rms_norm_eps": 0.1} | MSCALE),
    "deepseek-indexed": ("deepseek_v32", {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"]} | MSCALE),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True} | LLAMA3),
    "granite-hybrid-dense": ("granitemoehybrid", {"num_local_experts": 0, "mamba_n_groups": 2} | MAMBA_BIASES),
    "granite-hybrid-rope": (
        "granitemoehybrid",
        {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "attention_bias": True} | YARN,
    ),
    "granite-hybrid-no-attention": ("granitemoehybrid", {"layer_types": None, "time_step_limit": (0.5, 0.9)}),
    "nemotron-h-latent": ("nemotron_h", {"moe_latent_size": 23, "mlp_bias": True, "n_group": 3, "topk_group": 2}),
    "nemotron-h-biases": (
        "nemotron_h",
        {"hybrid_override_pattern": "EM*M-", "use_bias": True, "use_conv_bias": False, "conv_kernel": 2, "n_groups": 2}
        | {"mamba_hidden_act": "gelu", "norm_topk_prob": False, "sliding_window": 4, "attention_bias": True},
    ),
    "qwen3-5-biases": (
        "qwen3_5_text",
        {"attention_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu", "linear_num_key_heads": 10} | YARN,
    ),
    "qwen3-next-mixed": (
        "qwen3_next",
        {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_num_key_heads": 1, "linear_conv_kernel_dim": 3},
    ),
    "granite-published": ("granite", {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 8}),
}
