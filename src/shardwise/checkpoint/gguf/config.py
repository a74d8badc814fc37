"""The contents of a config.json, from a GGUF file. What the format does not record is as llama.cpp assumes it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.checkpoint.gguf.tensors import PLAIN_TYPES, listed
from shardwise.checkpoint.gguf.weights import ROTARY_TABLES
from shardwise.errors import ShardwiseError, explained, warn
from shardwise.tensors.dtypes import MODEL_DTYPES, Array, convert
from shardwise.tensors.sources import whole

Json = dict[str, Any]

_REQUIRED = object()
# Converters write a key for each setting of the original, also where it is off: at 0, or at one of these values.
_NO_EFFECT: Json = {
    "attention.causal": True,
    "tensor_data_layout": "Meta AI original pth",
    "expert_gating_func": 1,  # softmax
    "expert_weights_norm": True,
    "swin_norm": False,
    **dict.fromkeys(["expert_group_count", "expert_group_used_count", "moe_every_n_layers"], 1),
    **dict.fromkeys(["expert_weights_scale", "logit_scale", "residual_scale", "embedding_scale"], 1),
    **dict.fromkeys(["rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"], 1),
    **{"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1},
}
# These only size tensors, and a tensor that has no place is refused.
_SIZES = ("expert_feed_forward_length", "expert_shared_feed_forward_length")
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


class _Keys:
    """The architecture's keys and rotary tables. Each is taken once, so that any that was not understood shows."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."
        self.left = {k.removeprefix(self.prefix): v for k, v in file.metadata.items() if k.startswith(self.prefix)}
        self.left |= {name: file.entries[name] for name in ROTARY_TABLES if name in file.entries}

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED and key not in self.left:
            raise ShardwiseError(f"{self.file.path} lacks {self.prefix}{key}. Convert the model again.")
        value = self.left.pop(key, default)
        if isinstance(value, list) and len(set(value)) != 1:
            raise self.refusal(f"a {self.prefix}{key} for each layer")
        return value[0] if isinstance(value, list) else value

    def take_table(self, name: str) -> Array:
        tensor = listed(name, self.take(name))
        return convert(tensor.read(whole(tensor.shape)), "float32")

    def agree(self, key: str, value: float) -> None:
        if (stated := self.take(key, value)) != value:
            raise self.refusal(f"{self.prefix}{key} = {stated} instead of {value}")

    def has_tensor(self, name: str) -> bool:
        return name in self.file.entries

    def rows_of(self, name: str) -> int:
        if not self.has_tensor(name):
            raise ShardwiseError(f"{self.file.path} lacks the tensor {name}. Convert the model again.")
        return self.file.entries[name].shape[0]

    def refusal(self, what: str) -> ShardwiseError:
        return ShardwiseError(f"{self.file.path} has {what}, which is not supported. Use the original model.")


def read_settings(file: GgufFile) -> Json:
    architecture = str(file.metadata.get("general.architecture"))
    keys = _Keys(file, architecture)
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise keys.refusal(f"general.type = {kind!r}")
    if architecture not in _FAMILIES:
        raise ShardwiseError(
            f"{file.path} has the architecture {architecture!r}, which is not supported in GGUF files. "
            f"These are: {', '.join(_FAMILIES)}. Use the original model."
        )
    class_name, family = _FAMILIES[architecture]
    with explained(f"The metadata of {file.path} is not valid"):
        settings = {"architectures": [class_name]} | family(keys, _common(keys))
    if unknown := [key for key, value in keys.left.items() if _has_effect(key, value)]:
        raise keys.refusal(", ".join(key if key in ROTARY_TABLES else keys.prefix + key for key in unknown))
    return settings


def _has_effect(key: str, value: Any) -> bool:
    is_zero = type(value) in (int, float) and value == 0
    return not is_zero and key not in _SIZES and (key, value) not in _NO_EFFECT.items()


def read_sampling(file: GgufFile) -> Json:
    """The file's sampling defaults, as generation_config.json would have them."""
    prefix = "general.sampling."
    stated = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    if ignored := [prefix + key for key in ("xtc_probability", "mirostat") if stated.get(key)]:
        warn(f"{file.path.name} sets {', '.join(ignored)}, which shardwise does not apply.")
    settings = {ours: stated[key] for key, ours in _SAMPLING.items() if key in stated}
    settings = {name: round(value, 6) if isinstance(value, float) else value for name, value in settings.items()}
    if stated.get("penalty_last_n") == 0:
        settings.pop("repetition_penalty", None)
    if settings.get("top_k", 0) < 0:
        settings["top_k"] = 0
    if settings.get("temperature", 1) <= 0:
        return {name: value for name, value in settings.items() if name == "repetition_penalty"}
    return settings | {"do_sample": True} if settings.keys() - {"repetition_penalty"} else settings


def _common(keys: _Keys) -> Json:
    vocabulary, metadata = keys.rows_of("token_embd.weight"), keys.file.metadata
    keys.take("vocab_size", None)  # the table may have been trimmed since
    dtype = PLAIN_TYPES.get(keys.file.entries["token_embd.weight"].type)
    return {
        "quantization_config": {"quant_method": "gguf"},
        "dtype": dtype if dtype in MODEL_DTYPES else "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": keys.take("embedding_length"),
        "num_hidden_layers": keys.take("block_count"),
        "num_attention_heads": keys.take("attention.head_count"),
        "max_position_embeddings": keys.take("context_length"),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        **{f"{name}_token_id": metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")},
        "pad_token_id": None,
    }


def _llama_like(keys: _Keys, common: Json, model_type: str) -> Json:
    heads = common["num_attention_heads"]
    head_dim = keys.take("attention.key_length", common["hidden_size"] // heads)
    keys.agree("attention.value_length", head_dim)
    keys.agree("rope.dimension_count", head_dim)
    return common | {
        "model_type": model_type,
        "intermediate_size": keys.take("feed_forward_length"),
        "num_key_value_heads": keys.take("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
    }


def _rope(keys: _Keys) -> Json:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10000.0)}
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear", None))
    kind = keys.take("rope.scaling.type", "linear" if factor else "none")
    original = keys.take("rope.scaling.original_context_length", None)
    keys.take("rope.scaling.finetuned", None)
    if kind == "none":
        return rope
    if kind not in ("linear", "yarn") or not factor or (kind == "yarn" and not original):
        raise keys.refusal(f"the rotary scaling {kind!r} with the factor {factor} and original length {original}")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        for name in ("beta_fast", "beta_slow", "truncate"):
            if (value := keys.take(f"rope.scaling.yarn_{name}", None)) is not None:
                rope[name] = value
    return rope


def _llama(keys: _Keys, common: Json) -> Json:
    """Mistral's files are among these, and Mixtral's."""
    settings = _llama_like(keys, common, "llama")
    rope = settings["rope_parameters"]
    if keys.has_tensor("rope_freqs.weight") and rope["rope_type"] == "default":
        rope |= _llama3_scaling(keys, rope["rope_theta"], settings["head_dim"])
    window = {"sliding_window": keys.take("attention.sliding_window", None) or None}
    if keys.left.get("expert_count"):
        return settings | window | _experts(keys) | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    if window["sliding_window"]:
        return settings | window | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return settings | {switch: keys.has_tensor(name) for switch, name in biases.items()}


def _llama3_scaling(keys: _Keys, base: float, head_dim: int) -> Json:
    """The file has only each frequency's divisor. Finds the settings that give them all."""
    divisors = keys.take_table("rope_freqs.weight")
    factor, turns = float(divisors.max()), base ** -(np.arange(0, head_dim, 2) / head_dim) / (2 * math.pi)
    for original in (8192, *(1 << power for power in range(4, 21))):
        unscaled = np.clip((original * turns - 1) / 3, 0, 1)
        if divisors.shape == turns.shape and np.allclose(divisors * (unscaled + (1 - unscaled) / factor), 1, 1e-5):
            limits = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": original}
            return {"rope_type": "llama3", "factor": factor} | limits
    raise keys.refusal("a rope_freqs.weight that is not Llama 3's scaling")


def _experts(keys: _Keys) -> Json:
    return {"num_local_experts": keys.take("expert_count"), "num_experts_per_tok": keys.take("expert_used_count")}


def _qwen3(keys: _Keys, common: Json) -> Json:
    return _llama_like(keys, common, "qwen3") | {"attention_bias": keys.has_tensor("blk.0.attn_q.bias")}


def _qwen3_moe(keys: _Keys, common: Json) -> Json:
    own = {"model_type": "qwen3_moe", "moe_intermediate_size": keys.take("expert_feed_forward_length")}
    keys.left.setdefault("feed_forward_length", own["moe_intermediate_size"])  # no layer is dense
    return _qwen3(keys, common) | _experts(keys) | own | {"norm_topk_prob": keys.take("expert_weights_norm", True)}


def _gemma(keys: _Keys, common: Json, model_type: str, period: int, layers_of_27b: int) -> Json:
    """Every `period`th layer attends to everything. The 27B models alone scale their queries by another width."""
    settings, layers = _llama_like(keys, common, model_type), common["num_hidden_layers"]
    window = keys.take("attention.sliding_window", 4096 if model_type == "gemma2" else 0)
    is_27b = layers == layers_of_27b
    width = common["hidden_size"] // common["num_attention_heads"] if is_27b else settings["head_dim"]
    pattern = keys.left.pop("attention.sliding_window_pattern", period)
    slides = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(layers)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return settings | {
        "query_pre_attn_scalar": width,
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": kinds,
    }


def _gemma2(keys: _Keys, common: Json) -> Json:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    keys.agree("rope.freq_base_swa", keys.left.get("rope.freq_base", 10000.0))
    return _gemma(keys, common, "gemma2", 2, 46) | {name: keys.take(name, cap) or None for name, cap in caps.items()}


def _gemma3(keys: _Keys, common: Json) -> Json:
    settings = _gemma(keys, common, "gemma3_text", 6, 62)
    sliding = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", 10000.0)}
    return settings | {
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": sliding},
        "final_logit_softcapping": keys.take("final_logit_softcapping", None) or None,
    }


def _phi3(keys: _Keys, common: Json) -> Json:
    rotated = keys.take("rope.dimension_count")
    original = keys.take("rope.scaling.original_context_length", common["max_position_embeddings"])
    settings = _llama_like(keys, common, "phi3") | {"original_max_position_embeddings": original}
    rope = settings["rope_parameters"]
    rope["partial_rotary_factor"] = _fraction(rotated, settings["head_dim"])
    if keys.has_tensor("rope_factors_long.weight"):
        rope |= {
            f"{each}_factor": keys.take_table(f"rope_factors_{each}.weight").tolist() for each in ("long", "short")
        }
        rope |= {"rope_type": "longrope", "attention_factor": keys.take("rope.scaling.attn_factor", 1.0)}
    return settings | {"sliding_window": keys.take("attention.sliding_window", None) or None}


def _fraction(part: int, total: int) -> float:
    """One that gives `part` back, though transformers rounds the product down."""
    return part / total if int(part / total * total) == part else math.nextafter(part / total, 1)


def _layer_normed(keys: _Keys, common: Json, model_type: str, epsilon: str = "layer_norm_epsilon") -> Json:
    keys.agree("attention.head_count_kv", common["num_attention_heads"])
    keys.take("feed_forward_length", None)  # for GPT-2 the converter writes the usual one, whatever it is
    return common | {"model_type": model_type, epsilon: keys.take("attention.layer_norm_epsilon")}


def _gpt2(keys: _Keys, common: Json) -> Json:
    sizes = {"n_inner": keys.rows_of("blk.0.ffn_up.weight")}
    return (
        _layer_normed(keys, common, "gpt2") | sizes | {"max_position_embeddings": keys.rows_of("position_embd.weight")}
    )


def _gpt_neox(keys: _Keys, common: Json) -> Json:
    rotated = _fraction(keys.take("rope.dimension_count"), common["hidden_size"] // common["num_attention_heads"])
    return _layer_normed(keys, common, "gpt_neox", "layer_norm_eps") | {
        "intermediate_size": keys.rows_of("blk.0.ffn_up.weight"),
        "use_parallel_residual": keys.take("use_parallel_residual"),
        "attention_bias": keys.has_tensor("blk.0.attn_qkv.bias"),
        "rope_parameters": _rope(keys) | {"partial_rotary_factor": rotated},
    }


_FAMILIES: dict[str, tuple[str, Callable[[_Keys, Json], Json]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", partial(_llama_like, model_type="qwen2")),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3moe": ("Qwen3MoeForCausalLM", _qwen3_moe),
    "gemma2": ("Gemma2ForCausalLM", _gemma2),
    "gemma3": ("Gemma3ForCausalLM", _gemma3),
    "phi3": ("Phi3ForCausalLM", _phi3),
    "gpt2": ("GPT2LMHeadModel", _gpt2),
    "gptneox": ("GPTNeoXForCausalLM", _gpt_neox),
    "bloom": ("BloomForCausalLM", partial(_layer_normed, model_type="bloom")),
}
