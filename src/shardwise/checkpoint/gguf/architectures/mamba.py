"""The hybrids of Mamba-2 and attention, Nemotron-H and Granite 4, and Granite without Mamba."""

from shardwise.checkpoint.gguf.architectures.common import (
    NAMES,
    Original,
    attention_names,
    grouped_experts,
    has_attention_bias,
    has_biases,
    layer_types,
    llama_like,
    mlp_names,
    sizes,
)
from shardwise.checkpoint.gguf.changes import CONVOLUTIONS, DECAYS, each, flat, join, rotary_halves, split_qkv
from shardwise.checkpoint.gguf.keys import Json, Keys


def _mamba_names(module: str) -> dict[str, str]:
    parts = {"in": "in_proj", "conv1d": "conv1d", "dt.bias": "dt_bias", "a": "A_log", "d": "D", "norm": "norm"}
    return {f"ssm_{role}": f"{module}.{part}" for role, part in (parts | {"out": "out_proj"}).items()}


def _expert_names(module: str) -> dict[str, str]:
    return {
        "ffn_gate_inp": f"{module}.gate",
        "exp_probs_b.bias": f"{module}.gate.e_score_correction_bias",
        **mlp_names("_exps", f"{module}.experts.#"),
        **mlp_names("_shexp", f"{module}.shared_experts"),
        "ffn_latent_down": f"{module}.fc1_latent_proj",
        "ffn_latent_up": f"{module}.fc2_latent_proj",
    }


_NEMOTRON = {
    "L": "backbone.layers",
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    "attn_norm": "L.norm",
    **_mamba_names("L.mixer"),
    **attention_names("L.mixer"),
    **mlp_names("", "L.mixer"),
    **_expert_names("L.mixer"),
}
# The converter made one block of the two layers that draft.
_NEMOTRON_DRAFT = _expert_names("mtp.layers.1.mixer") | {"post_attention_norm": "mtp.layers.1.norm"}
_GRANITE = NAMES | {
    **_mamba_names("L.mamba"),
    "ffn_gate_inp": "L.block_sparse_moe.router",
    **mlp_names("_exps", "L.block_sparse_moe.experts.#"),
    "ffn_gate_up": "L.shared_mlp.input_linear",
    **dict.fromkeys(["ffn_down", "ffn_down_shexp"], "L.shared_mlp.output_linear"),
}
_STEPS = (split_qkv, CONVOLUTIONS, DECAYS, each(r"ssm_d$|ssm_norm\.", flat))
# What tells each kind of Nemotron-H's layers.
_KINDS = {"ssm_a": "linear_attention", "ffn_gate_inp.weight": "moe", "ffn_up.weight": "mlp"}


def nemotron_h(keys: Keys) -> Original:
    keys.ignore("rope.")  # it has no positions
    kinds = [
        next((kind for name, kind in _KINDS.items() if keys.has_tensor(f"blk.{index}.{name}")), "full_attention")
        for index in range(keys.layers)
    ]
    heads, head_dim = keys.take("ssm.time_step_rank"), keys.take("attention.key_length")
    keys.agree("attention.value_length", head_dim)
    epsilon = keys.take("attention.layer_norm_epsilon", keys.take("attention.layer_norm_rms_epsilon", 1e-5))
    settings = sizes(keys, "nemotron_h", "NemotronHForCausalLM") | {
        "layers_block_type": kinds,
        "layer_norm_epsilon": epsilon,
        "num_key_value_heads": keys.take("attention.head_count_kv") or None,
        "head_dim": head_dim,
        "mlp_bias": has_biases(keys, "ffn_up", "ffn_up_shexp"),
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.take("ssm.inner_size") // heads,
        "n_groups": keys.take("ssm.group_count"),
        "ssm_state_size": keys.take("ssm.state_size"),
        "conv_kernel": keys.take("ssm.conv_kernel"),
        "use_conv_bias": has_biases(keys, "ssm_conv1d"),
        "use_bias": has_biases(keys, "ssm_in"),
    }
    keys.ignore("feed_forward_length")  # some converters give dense layers the experts' width
    if "mlp" in kinds:
        settings["intermediate_size"] = keys.rows_of(f"blk.{kinds.index('mlp')}.ffn_up.weight")
    if "moe" in kinds:
        settings |= grouped_experts(keys) | {
            "moe_shared_expert_intermediate_size": keys.take("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.take("moe_latent_size", None) or None,
        }
    keys.ignore("expert_")
    return Original(settings, _NEMOTRON, (*_STEPS, rotary_halves(head_dim)), _NEMOTRON_DRAFT)


def granite(keys: Keys) -> Original:
    keys.ignore("ssm.")  # Granite 4's models without Mamba layers have these too
    settings = _granite(keys, "granite", "GraniteForCausalLM")
    settings["mlp_bias"] = has_biases(keys, "ffn_up")
    if settings.pop("position_embedding_type") != "rope":
        raise keys.file.refusal("no rotary positions")
    return Original(settings, NAMES, (split_qkv, rotary_halves(settings["head_dim"])))


def granite_hybrid(keys: Keys) -> Original:
    settings = _granite(keys, "granitemoehybrid", "GraniteMoeHybridForCausalLM")
    heads, inner = keys.take("ssm.time_step_rank"), keys.take("ssm.inner_size")
    settings |= layer_types(keys.layers_with("ssm_a"), "linear_attention") | {
        "num_local_experts": keys.take("expert_count", 0),
        "num_experts_per_tok": keys.take("expert_used_count", 0),
        "shared_intermediate_size": keys.take("expert_shared_feed_forward_length", settings["intermediate_size"]),
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_expand": inner // settings["hidden_size"],
        "mamba_n_groups": keys.take("ssm.group_count"),
        "mamba_d_state": keys.take("ssm.state_size"),
        "mamba_d_conv": keys.take("ssm.conv_kernel"),
        "mamba_conv_bias": has_biases(keys, "ssm_conv1d"),
        "mamba_proj_bias": has_biases(keys, "ssm_in"),
    }
    shared = (
        join([f"ffn_{part}{end}.weight" for part in ("gate", "up")], "ffn_gate_up.weight") for end in ("", "_shexp")
    )
    return Original(settings, _GRANITE, (*_STEPS, rotary_halves(settings["head_dim"]), *shared))


def _granite(keys: Keys, model_type: str, class_name: str) -> Json:
    rotates = keys.take("rope.scaling.finetuned", True)  # llama.cpp uses this key as that switch
    settings = llama_like(keys, model_type, class_name)
    return settings | {
        "position_embedding_type": "rope" if rotates else "nope",
        "attention_bias": has_attention_bias(keys),
        "attention_multiplier": keys.take("attention.scale", 0) or settings["head_dim"] ** -0.5,
        "embedding_multiplier": keys.take("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.take("residual_scale", 0) or 1.0,
        "logits_scaling": keys.take("logit_scale", 0) or 1.0,
    }
