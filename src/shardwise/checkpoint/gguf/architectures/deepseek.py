"""DeepSeek V3 and the families that follow it: Kimi K2, and GLM from 4.5 on."""

from shardwise.checkpoint.gguf.architectures.common import (
    NAMES,
    Original,
    grouped_experts,
    has_attention_bias,
    has_biases,
    llama_like,
    mlp_names,
    sizes,
)
from shardwise.checkpoint.gguf.changes import Tensors, drop
from shardwise.checkpoint.gguf.keys import Json, Keys
from shardwise.checkpoint.gguf.rope import read_rope

_NAMES = NAMES | {
    "exp_probs_b.bias": "L.mlp.gate.e_score_correction_bias",
    **mlp_names("_shexp", "L.mlp.shared_experts"),
    **{f"attn_{part}": f"L.self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"L.self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "L.self_attn.kv_a_proj_with_mqa",
    "indexer.attn_q_b": "L.self_attn.indexer.wq_b",
    "indexer.attn_k": "L.self_attn.indexer.wk",
    "indexer.k_norm": "L.self_attn.indexer.k_norm",
    "indexer.proj": "L.self_attn.indexer.weights_proj",
}


def glm4_moe(keys: Keys) -> Original:
    keys.ignore("rope.dimension_sections")  # GLM-4.5V's, for images
    settings = llama_like(keys, "glm4_moe", "Glm4MoeForCausalLM", rotates_part=True) | _feed_forwards(keys)
    switches = {"attention_bias": has_attention_bias(keys), "use_qk_norm": keys.has_tensor("blk.0.attn_q_norm.weight")}
    return Original(settings | switches, _NAMES)


def deepseek_v3(keys: Keys) -> Original:
    """GLM-4.7-Flash computes the same."""
    if any(keys.layers_with("ffn_gate_inp.weight")) and not any(keys.layers_with("exp_probs_b.bias")):
        raise keys.file.refusal("experts without a correction bias, as in DeepSeek V2")
    return Original(_latent(keys, "deepseek_v3", "DeepseekV3ForCausalLM"), _NAMES, (_flatten_heads,))


def deepseek_v32(keys: Keys) -> Original:
    settings = _latent(keys, "deepseek_v32", "DeepseekV32ForCausalLM") | _indexer(keys)
    return Original(settings, _NAMES, (_flatten_heads,))


def glm_moe_dsa(keys: Keys) -> Original:
    settings = _latent(keys, "glm_moe_dsa", "GlmMoeDsaForCausalLM") | _indexer(keys)
    selects = keys.layers_with("indexer.attn_k.weight")
    if settings["max_position_embeddings"] >= 1 << 20:  # early files of GLM-5.2 don't say that layers share indices
        selects = [has and (index < 2 or index % 4 == 2) for index, has in enumerate(selects)]
    kinds = ["full" if flag else "shared" for flag in keys.take_each("attention.indexer.types", selects)]
    idle = drop(*(f"blk.{index}.indexer." for index, kind in enumerate(kinds) if kind == "shared"))
    return Original(settings | {"indexer_types": kinds}, _NAMES, (_flatten_heads, idle))


def _feed_forwards(keys: Keys) -> Json:
    return grouped_experts(keys) | {"first_k_dense_replace": keys.take("leading_dense_block_count", 0)}


def _latent(keys: Keys, model_type: str, class_name: str) -> Json:
    settings, rope, rotated = sizes(keys, model_type, class_name), read_rope(keys), keys.take("rope.dimension_count")
    if multiplier := keys.take("rope.scaling.yarn_log_multiplier", 0):
        rope |= dict.fromkeys(["mscale", "mscale_all_dim"], round(multiplier * 10, 6))
    # Files with one attn_kv_b have no keys of their own for the heads' widths.
    key_dim, value_dim = (
        keys.take(f"attention.{part}_length_mla", keys.take(f"attention.{part}_length")) for part in ("key", "value")
    )
    keys.ignore("attention.head_count_kv")
    if (settings["hidden_size"], keys.left.get("expert_count")) == (7168, 256):  # early files of V3 and R1 lack these
        keys.left = {"expert_group_count": 8, "expert_group_used_count": 4} | keys.left
    return (settings | _feed_forwards(keys)) | {
        "intermediate_size": keys.take("feed_forward_length"),
        "num_key_value_heads": settings["num_attention_heads"],
        "q_lora_rank": keys.take("attention.q_lora_rank", None) or None,
        "kv_lora_rank": keys.take("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_dim - rotated,
        "v_head_dim": value_dim,
        "attention_bias": has_biases(keys, "attn_kv_a_mqa"),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def _indexer(keys: Keys) -> Json:
    names = {"index_n_heads": "head_count", "index_head_dim": "key_length", "index_topk": "top_k"}
    return {ours: keys.take(f"attention.indexer.{key}") for ours, key in names.items()}


def _flatten_heads(tensors: Tensors) -> None:
    """The converter cut kv_b_proj into the halves that the decoder holds, with an axis for the heads."""
    for role in tensors.keys() & {"attn_k_b.weight", "attn_v_b.weight"}:
        heads, rows, columns = tensors[role].shape
        tensors[role] = tensors[role].reshaped(heads * rows, columns)
