"""What the architectures share. A setting that the format does not record is as llama.cpp assumes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardwise.checkpoint.gguf.changes import Step, split_qkv
from shardwise.checkpoint.gguf.keys import Json, Keys
from shardwise.checkpoint.gguf.rope import read_rope, rotated_part
from shardwise.checkpoint.gguf.tensors import PLAIN_TYPES
from shardwise.tensors.dtypes import MODEL_DTYPES

SIGMOID = 2  # as an expert_gating_func


@dataclass(frozen=True)
class Original:
    """The model that a file was converted from."""

    settings: Json  # its config.json
    # Its names for the file's modules, or for single tensors. L stands for a layer, and # for an expert's number.
    names: Mapping[str, str]
    steps: Sequence[Step] = (split_qkv,)
    draft_names: Mapping[str, str] = field(default_factory=dict)  # those that differ in multi-token prediction


def mlp_names(ending: str, module: str, parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
    return {f"ffn_{role}{ending}": f"{module}.{part}" for role, part in zip(("gate", "up", "down"), parts, strict=True)}


def attention_names(module: str) -> dict[str, str]:
    projections = {f"attn_{part}": f"{module}.{part}_proj" for part in "qkv"} | {"attn_output": f"{module}.o_proj"}
    return projections | {f"attn_{part}_norm": f"{module}.{part}_norm" for part in "qk"}


NUMBERED = ("w1", "w3", "w2")  # gate, up and down in Mixtral's words
NAMES = {
    "L": "model.layers",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "L.input_layernorm",
    **attention_names("L.self_attn"),
    **dict.fromkeys(["ffn_norm", "post_attention_norm"], "L.post_attention_layernorm"),
    **mlp_names("", "L.mlp"),
    "ffn_gate_inp": "L.mlp.gate",
    **mlp_names("_exps", "L.mlp.experts.#"),
}


def sizes(keys: Keys, model_type: str, class_name: str) -> Json:
    vocabulary, metadata = keys.rows_of("token_embd.weight"), keys.file.metadata
    keys.take("vocab_size", None)  # the table may have been trimmed since
    dtype = PLAIN_TYPES.get(keys.file.entries["token_embd.weight"].type)
    return {
        "architectures": [class_name],
        "model_type": model_type,
        "quantization_config": {"quant_method": "gguf"},
        "dtype": dtype if dtype in MODEL_DTYPES else "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": keys.take("embedding_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.take("attention.head_count"),
        "max_position_embeddings": keys.take("context_length"),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        **{f"{name}_token_id": metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")},
        "pad_token_id": None,
    }


def llama_like(keys: Keys, model_type: str, class_name: str, rotates_part: bool = False) -> Json:
    settings = sizes(keys, model_type, class_name)
    heads, rope = settings["num_attention_heads"], read_rope(keys)
    head_dim = keys.take("attention.key_length", settings["hidden_size"] // heads)
    keys.agree("attention.value_length", head_dim)
    if rotates_part:
        rope |= rotated_part(keys.take("rope.dimension_count"), head_dim)
    keys.agree("rope.dimension_count", head_dim)
    if "expert_feed_forward_length" in keys.left:  # perhaps no layer is dense
        keys.left.setdefault("feed_forward_length", keys.left["expert_feed_forward_length"])
    return settings | {
        "intermediate_size": keys.take("feed_forward_length"),
        "num_key_value_heads": keys.take("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def experts(keys: Keys, count: str = "num_local_experts") -> Json:
    """`count` is the family's name for the number of experts."""
    return {count: keys.take("expert_count"), "num_experts_per_tok": keys.take("expert_used_count")}


def grouped_experts(keys: Keys, renormalizes: bool = False) -> Json:
    """DeepSeek's, with sigmoid scores and a shared expert."""
    keys.agree("expert_gating_func", SIGMOID)
    groups = keys.take("expert_group_count", 1) or 1
    return experts(keys, "n_routed_experts") | {
        "moe_intermediate_size": keys.take("expert_feed_forward_length"),
        "n_shared_experts": keys.take("expert_shared_count"),
        "n_group": groups,
        "topk_group": keys.take("expert_group_used_count", groups) or groups,
        "routed_scaling_factor": keys.take("expert_weights_scale", 1.0) or 1.0,
        "norm_topk_prob": keys.take("expert_weights_norm", renormalizes),
    }


def has_biases(keys: Keys, *modules: str) -> bool:
    return any(keys.layers_with(*(f"{module}.bias" for module in modules)))


def has_attention_bias(keys: Keys) -> bool:
    return has_biases(keys, "attn_q", "attn_qkv")


def sliding_layers(keys: Keys, period: int) -> list[bool]:
    """Unless the file says otherwise, every `period`th layer attends to everything."""
    pattern = keys.left.pop("attention.sliding_window_pattern", period)
    if isinstance(pattern, list):
        return [bool(each) for each in pattern[: keys.layers]]
    return [(index + 1) % pattern != 0 for index in range(keys.layers)]


def layer_types(flags: Sequence[bool], kind: str) -> Json:
    """The flagged layers are of this kind, and the others have full attention."""
    return {"layer_types": [kind if flag else "full_attention" for flag in flags]}
