"""Llama, Mistral, and the families that differ little from them."""

from shardwise.checkpoint.gguf.architectures.common import (
    NAMES,
    NUMBERED,
    SIGMOID,
    Original,
    experts,
    has_attention_bias,
    has_biases,
    layer_types,
    llama_like,
    mlp_names,
    sliding_layers,
)
from shardwise.checkpoint.gguf.changes import rotary_halves, split_qkv
from shardwise.checkpoint.gguf.keys import Json, Keys
from shardwise.checkpoint.gguf.rope import llama3_scaling

_MIXTRAL = NAMES | {
    "ffn_gate_inp": "L.block_sparse_moe.gate",
    **mlp_names("_exps", "L.block_sparse_moe.experts.#", NUMBERED),
    "exp_probs_b.bias": "L.block_sparse_moe.e_score_correction_bias",
}
_LLAMA4 = NAMES | {
    **mlp_names("", "L.feed_forward"),
    "ffn_gate_inp": "L.feed_forward.router",
    **mlp_names("_exps", "L.feed_forward.experts.#"),
    **mlp_names("_shexp", "L.feed_forward.shared_expert"),
}
_PHI3 = NAMES | {"attn_qkv": "L.self_attn.qkv_proj", "ffn_up": "L.mlp.gate_up_proj"}
_MISTRAL_V01 = (4096, 14336, 10_000, "default")


def llama(keys: Keys) -> Original:
    """Mistral's files are among these, and Mixtral's."""
    settings = llama_like(keys, "llama", "LlamaForCausalLM")
    rope, steps = settings["rope_parameters"], (split_qkv, rotary_halves(settings["head_dim"]))
    rope |= llama3_scaling(keys, rope, settings["head_dim"])
    window = {"sliding_window": keys.take("attention.sliding_window", None) or None}
    if keys.left.get("expert_count"):
        settings |= window | experts(keys) | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        return Original(settings, _MIXTRAL, steps)
    # Files of Mistral 7B v0.1 and its fine-tunes state none. Later models of that shape have another base.
    if (settings["hidden_size"], settings["intermediate_size"], rope["rope_theta"], rope["rope_type"]) == _MISTRAL_V01:
        window["sliding_window"] = window["sliding_window"] or 4096
    if window["sliding_window"]:
        settings |= window | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    else:
        settings |= {"attention_bias": has_attention_bias(keys), "mlp_bias": has_biases(keys, "ffn_up")}
    return Original(settings, NAMES, steps)


def mistral3(keys: Keys) -> Original:
    """Ministral 3, and Mistral Small 3, which has plain rotary positions."""
    if keys.left.get("rope.scaling.type") != "yarn":
        return llama(keys)
    settings = llama_like(keys, "ministral3", "Ministral3ForCausalLM")
    settings["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": keys.take("rope.scaling.yarn_log_multiplier", 0.0),
        "llama_4_scaling_beta": keys.take("attention.temperature_scale", 0.0),
    }
    return Original(settings, NAMES, (split_qkv, rotary_halves(settings["head_dim"])))


def llama4(keys: Keys) -> Original:
    settings = llama_like(keys, "llama4_text", "Llama4ForCausalLM") | experts(keys)
    settings["rope_parameters"] |= llama3_scaling(keys, settings["rope_parameters"], settings["head_dim"])
    has_chunks = keys.take("attention.sliding_window", None) != 0
    rotates = keys.take_each("attention.rope_pattern", sliding_layers(keys, 4) if has_chunks else True)
    settings |= layer_types([has_chunks and each for each in rotates], "chunked_attention") | {
        "intermediate_size_mlp": settings["intermediate_size"],
        "intermediate_size": keys.take("expert_feed_forward_length"),
        "interleave_moe_layer_step": keys.take("interleave_moe_layer_step"),
        "moe_layers": [index for index, has in enumerate(keys.layers_with("ffn_gate_inp.weight")) if has],
        "no_rope_layers": list(map(int, rotates)),
        "use_qk_norm": settings["num_local_experts"] != 128,  # Maverick
        "attention_bias": has_attention_bias(keys),
    }
    return Original(settings, _LLAMA4)


def minimax_m2(keys: Keys) -> Original:
    keys.agree("expert_gating_func", SIGMOID)
    return Original(llama_like(keys, "minimax_m2", "MiniMaxM2ForCausalLM", rotates_part=True) | experts(keys), _MIXTRAL)


def phi3(keys: Keys) -> Original:
    original = keys.take("rope.scaling.original_context_length", keys.left.get("context_length"))
    settings: Json = llama_like(keys, "phi3", "Phi3ForCausalLM", rotates_part=True) | {
        "original_max_position_embeddings": original,
        "sliding_window": keys.take("attention.sliding_window", None) or None,
    }
    if keys.has_tensor("rope_factors_long.weight"):
        settings["rope_parameters"] |= {
            **{f"{each}_factor": keys.take_table(f"rope_factors_{each}.weight").tolist() for each in ("long", "short")},
            "rope_type": "longrope",
            "attention_factor": keys.take("rope.scaling.attn_factor", 1.0),
        }
    return Original(settings, _PHI3, steps=())
