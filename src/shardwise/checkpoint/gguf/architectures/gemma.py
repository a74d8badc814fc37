"""Gemma 2, 3 and 4."""

from collections.abc import Sequence

from shardwise.checkpoint.gguf.architectures.common import (
    NAMES,
    Original,
    has_attention_bias,
    layer_types,
    llama_like,
    mlp_names,
    sizes,
    sliding_layers,
)
from shardwise.checkpoint.gguf.changes import each, split_qkv
from shardwise.checkpoint.gguf.keys import Json, Keys
from shardwise.checkpoint.gguf.rope import rotated_part
from shardwise.checkpoint.gguf.tensors import less_one

_NAMES = NAMES | {"ffn_norm": "L.pre_feedforward_layernorm", "post_ffw_norm": "L.post_feedforward_layernorm"}
_GEMMA4 = _NAMES | {
    "layer_output_scale.weight": "L.layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "L.per_layer_input_gate",
    "proj": "L.per_layer_projection",
    "post_norm": "L.post_per_layer_input_norm",
    "ffn_gate_inp": "L.router.proj",
    "ffn_gate_inp.scale": "L.router.scale",
    "ffn_down_exps.scale": "L.router.per_expert_scale",
    **mlp_names("_exps", "L.experts.#"),
    "pre_ffw_norm_2": "L.pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{number}": f"L.post_feedforward_layernorm_{number}" for number in (1, 2)},
}
_STEPS = (split_qkv, each(r".*norm\.weight", lambda tensor: tensor.mapped(less_one)))


def gemma2(keys: Keys) -> Original:
    keys.agree("rope.freq_base_swa", keys.left.get("rope.freq_base", 10000.0))
    settings = llama_like(keys, "gemma2", "Gemma2ForCausalLM")
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    settings |= _attention(keys, settings, keys.take("attention.sliding_window", 4096), period=2, layers_of_27b=46)
    return Original(settings | {name: keys.take(name, cap) or None for name, cap in caps.items()}, _NAMES, _STEPS)


def gemma3(keys: Keys) -> Original:
    settings = llama_like(keys, "gemma3_text", "Gemma3ForCausalLM")
    settings |= _attention(keys, settings, keys.take("attention.sliding_window", 0), period=6, layers_of_27b=62)
    return Original(settings | _rope_and_cap(keys, settings["rope_parameters"]), _NAMES, _STEPS)


def _attention(keys: Keys, settings: Json, window: int, period: int, layers_of_27b: int) -> Json:
    """The 27B models alone scale their queries by another width than their heads'."""
    is_27b = keys.layers == layers_of_27b
    width = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    slides = [bool(window) and flag for flag in sliding_layers(keys, period)]
    return layer_types(slides, "sliding_attention") | {
        "query_pre_attn_scalar": width,
        "sliding_window": window or settings["max_position_embeddings"],
    }


def _rope_and_cap(keys: Keys, full: Json) -> Json:
    sliding = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", 10000.0)}
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "final_logit_softcapping": keys.take("final_logit_softcapping", None) or None,
    }


def gemma4(keys: Keys) -> Original:
    """Its norms are stored as they are."""
    settings, slides = sizes(keys, "gemma4_text", "Gemma4ForCausalLM"), sliding_layers(keys, 6)
    head_dim, global_head_dim = keys.take("attention.key_length_swa"), keys.take("attention.key_length")
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.agree(key, global_head_dim)
        keys.agree(f"{key}_swa", head_dim)
    shared = keys.take("attention.shared_kv_layers", 0)
    are_shared = [index >= keys.layers - shared for index in range(keys.layers)]
    kv_heads, global_kv_heads = _two_values(keys, "attention.head_count_kv", [not flag for flag in slides])
    inner, shared_inner = _two_values(keys, "feed_forward_length", are_shared)
    has_values = keys.layers_with("attn_v.weight", "attn_qkv.weight")
    settings |= layer_types(slides, "sliding_attention") | _rope_and_cap(keys, _proportional(keys, global_head_dim))
    settings |= {
        "head_dim": head_dim,
        "global_head_dim": global_head_dim,
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": global_kv_heads,
        "attention_k_eq_v": not all(has_values[: keys.layers - shared]),
        "attention_bias": has_attention_bias(keys),
        "sliding_window": keys.take("attention.sliding_window"),
        "num_kv_shared_layers": shared,
        "intermediate_size": inner,
        "use_double_wide_mlp": shared_inner != inner,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "hidden_size_per_layer_input": keys.take("embedding_length_per_layer_input", 0),
    }
    if settings["hidden_size_per_layer_input"]:
        settings["vocab_size_per_layer_input"] = keys.rows_of("per_layer_token_embd.weight")
    count, chosen = keys.take("expert_count", None), keys.take("expert_used_count", None)
    if any(keys.layers_with("ffn_gate_inp.weight")):
        settings |= {"enable_moe_block": True, "num_experts": count, "top_k_experts": chosen}
        settings["moe_intermediate_size"] = keys.take("expert_feed_forward_length")
    return Original(settings, _GEMMA4)


def _two_values(keys: Keys, key: str, flags: Sequence[bool]) -> tuple[int, int]:
    """That of the layers without the flag, and that of those with it. The tensors' shapes show any third."""
    by_flag = dict(zip(flags, keys.take_each(key), strict=True))
    usual = by_flag.get(False, by_flag.get(True, 0))
    return usual, by_flag.get(True, usual)


def _proportional(keys: Keys, head_dim: int) -> Json:
    """The converter stops the frequencies that don't rotate with a huge divisor."""
    divisors = keys.take_table("rope_freqs.weight")
    pairs = int((divisors == 1).sum())
    if divisors.shape != (head_dim // 2,) or not (divisors[pairs:] > 1e20).all():
        raise keys.file.refusal("a rope_freqs.weight that is not Gemma 4's")
    rope = {"rope_type": "proportional", "rope_theta": keys.take("rope.freq_base")}
    return rope | rotated_part(2 * pairs, head_dim)
