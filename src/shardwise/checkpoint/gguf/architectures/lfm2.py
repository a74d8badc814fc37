"""LFM2, the hybrid of short convolutions and attention."""

from shardwise.checkpoint.gguf.architectures.common import (
    NAMES,
    NUMBERED,
    SIGMOID,
    Original,
    experts,
    has_biases,
    layer_types,
    llama_like,
    mlp_names,
)
from shardwise.checkpoint.gguf.changes import CONVOLUTIONS, split_qkv
from shardwise.checkpoint.gguf.keys import Json, Keys

_NAMES = NAMES | {
    **dict.fromkeys(["token_embd_norm", "output_norm"], "model.embedding_norm"),
    "attn_norm": "L.operator_norm",
    **{f"attn_{part}_norm": f"L.self_attn.{part}_layernorm" for part in "qk"},
    "attn_output": "L.self_attn.out_proj",
    **{f"shortconv.{part}": f"L.conv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "L.ffn_norm",
    **mlp_names("", "L.feed_forward", NUMBERED),
    "ffn_gate_inp": "L.feed_forward.gate",
    "exp_probs_b.bias": "L.feed_forward.expert_bias",
    **mlp_names("_exps", "L.feed_forward.experts.#", NUMBERED),
}
_STEPS = (split_qkv, CONVOLUTIONS)


def lfm2(keys: Keys) -> Original:
    return Original(_lfm2(keys, "lfm2", "Lfm2ForCausalLM") | {"block_auto_adjust_ff_dim": False}, _NAMES, _STEPS)


def lfm2_moe(keys: Keys) -> Original:
    keys.agree("expert_gating_func", SIGMOID)
    settings = (_lfm2(keys, "lfm2_moe", "Lfm2MoeForCausalLM") | experts(keys, "num_experts")) | {
        "moe_intermediate_size": keys.take("expert_feed_forward_length"),
        "num_dense_layers": keys.take("leading_dense_block_count", 0),
        "use_expert_bias": has_biases(keys, "exp_probs_b"),
        "routed_scaling_factor": keys.take("expert_weights_scale", 1.0) or 1.0,
    }
    return Original(settings, _NAMES, _STEPS)


def _lfm2(keys: Keys, model_type: str, class_name: str) -> Json:
    settings = llama_like(keys, model_type, class_name) | layer_types(keys.layers_with("shortconv.conv.weight"), "conv")
    settings["norm_eps"] = settings.pop("rms_norm_eps")
    return settings | {"conv_L_cache": keys.take("shortconv.l_cache"), "conv_bias": has_biases(keys, "shortconv.conv")}
