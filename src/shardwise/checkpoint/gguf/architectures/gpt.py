"""GPT-2, GPT-NeoX, BLOOM and gpt-oss."""

from shardwise.checkpoint.gguf.architectures.common import (
    NAMES,
    Original,
    experts,
    has_attention_bias,
    layer_types,
    llama_like,
    sizes,
    sliding_layers,
)
from shardwise.checkpoint.gguf.changes import Step, each
from shardwise.checkpoint.gguf.keys import Json, Keys
from shardwise.checkpoint.gguf.rope import read_rope, rotated_part
from shardwise.checkpoint.gguf.tensors import PLAIN_TYPES

_GPT2 = {
    "L": "transformer.h",
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "L.ln_1",
    "attn_qkv": "L.attn.c_attn",
    "attn_output": "L.attn.c_proj",
    "ffn_norm": "L.ln_2",
    "ffn_up": "L.mlp.c_fc",
    "ffn_down": "L.mlp.c_proj",
}
_NEOX = NAMES | {
    "L": "gpt_neox.layers",
    "token_embd": "gpt_neox.embed_in",
    "output_norm": "gpt_neox.final_layer_norm",
    "attn_qkv": "L.attention.query_key_value",
    "attn_output": "L.attention.dense",
    "ffn_up": "L.mlp.dense_h_to_4h",
    "ffn_down": "L.mlp.dense_4h_to_h",
}
_BLOOM = _NEOX | {
    "L": "transformer.h",
    "token_embd": "transformer.word_embeddings",
    "token_embd_norm": "transformer.word_embeddings_layernorm",
    "output_norm": "transformer.ln_f",
    "attn_qkv": "L.self_attention.query_key_value",
    "attn_output": "L.self_attention.dense",
}
_GPT_OSS = NAMES | {"attn_sinks.weight": "L.self_attn.sinks", "ffn_gate_inp": "L.mlp.router"}


def gpt2(keys: Keys) -> Original:
    settings = _layer_normed(keys, "gpt2", "GPT2LMHeadModel") | {
        "n_inner": keys.rows_of("blk.0.ffn_up.weight"),
        "max_position_embeddings": keys.rows_of("position_embd.weight"),
    }
    # Its linears are [inputs, outputs], but a quantized matrix never is.
    linears = r"(attn_qkv|attn_output|ffn_up|ffn_down)\.weight"
    transpose = each(linears, lambda tensor: tensor.transposed() if tensor.type in PLAIN_TYPES else tensor)
    return Original(settings, _GPT2, (transpose,))


def gpt_neox(keys: Keys) -> Original:
    settings = _layer_normed(keys, "gpt_neox", "GPTNeoXForCausalLM", "layer_norm_eps")
    head_dim = settings["hidden_size"] // settings["num_attention_heads"]
    settings |= {
        "intermediate_size": keys.rows_of("blk.0.ffn_up.weight"),
        "use_parallel_residual": keys.take("use_parallel_residual"),
        "attention_bias": has_attention_bias(keys),
        "rope_parameters": read_rope(keys) | rotated_part(keys.take("rope.dimension_count"), head_dim),
    }
    return Original(settings, _NEOX, (_by_head(settings),))


def bloom(keys: Keys) -> Original:
    settings = _layer_normed(keys, "bloom", "BloomForCausalLM")
    return Original(settings, _BLOOM, (_by_head(settings),))


def gpt_oss(keys: Keys) -> Original:
    keys.agree("rope.freq_base_swa", keys.left.get("rope.freq_base", 10000.0))
    settings = llama_like(keys, "gpt_oss", "GptOssForCausalLM") | experts(keys)
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"].setdefault("truncate", False)  # as in the originals; only newer files say so
    settings |= layer_types(sliding_layers(keys, 2), "sliding_attention") | {
        "sliding_window": keys.take("attention.sliding_window"),
        "attention_bias": has_attention_bias(keys),
    }
    return Original(settings, _GPT_OSS)


def _layer_normed(keys: Keys, model_type: str, class_name: str, epsilon: str = "layer_norm_epsilon") -> Json:
    settings = sizes(keys, model_type, class_name)
    keys.agree("attention.head_count_kv", settings["num_attention_heads"])
    keys.take("feed_forward_length", None)  # for GPT-2 the converter writes the usual one, whatever it is
    return settings | {epsilon: keys.take("attention.layer_norm_epsilon")}


def _by_head(settings: Json) -> Step:
    """The converter put all the queries first."""
    heads = settings["num_attention_heads"]
    return each(r"attn_qkv\.", lambda tensor: tensor.reordered(heads, 3, settings["hidden_size"] // heads))
