"""Which function describes which model_type, and the checks that hold for all of them."""

from collections.abc import Callable

from shardwise.errors import ShardwiseError, check_integer, explained
from shardwise.models.families import (
    bloom,
    deepseek,
    experts,
    gemma,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    lfm2,
    llama,
    llama4,
    minimax_m2,
    nemotron_h,
    opt,
    phi3,
    qwen3_5,
    qwen_vl,
    smollm3,
)
from shardwise.models.families.common import Config, Unsupported, has_dynamic_rope
from shardwise.models.families.wrappers import WRAPPERS, text_config_of
from shardwise.models.spec import ModelSpec
from shardwise.quantization.methods.registry import reader_for

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.ministral,
    "ministral3": llama.ministral3,
    "mixtral": experts.mixtral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen2_moe": experts.qwen2_moe,
    "qwen3_moe": experts.qwen3_moe,
    "glm4_moe": glm4_moe.glm4_moe,
    "minimax_m2": minimax_m2.minimax_m2,
    "gpt_oss": gpt_oss.gpt_oss,
    "llama4_text": llama4.llama4,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "phi3": phi3.phi3,
    "gpt2": gpt2.gpt2,
    "gptj": gptj.gptj,
    "gpt_neox": gpt_neox.gpt_neox,
    "opt": opt.opt,
    "bloom": bloom.bloom,
    "smollm3": smollm3.smollm3,
    "granite": granite.granite,
    "granitemoehybrid": granite.granite_hybrid,
    "nemotron_h": nemotron_h.nemotron_h,
    "deepseek_v3": deepseek.deepseek_v3,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "deepseek_v32": deepseek.deepseek_v32,
    "glm_moe_dsa": deepseek.glm_moe_dsa,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
}

# transformers has a language model of these types only inside a wrapper.
TEXT_HALVES: dict[str, Callable[[Config], ModelSpec]] = {
    "qwen2_vl_text": llama.qwen2,
    "qwen2_5_vl_text": llama.qwen2,
    "qwen3_vl_text": qwen_vl.qwen3_vl,
    "qwen3_vl_moe_text": qwen_vl.qwen3_vl_moe,
}


def family_of(config: Config) -> Callable[[Config], ModelSpec] | None:
    """For a wrapper, that of its text model."""
    return (FAMILIES | TEXT_HALVES).get(text_config_of(config).model_type)


def describe(config: Config) -> ModelSpec:
    reader_for(config)
    _refuse_other_kinds_of_model(text := text_config_of(config))
    with explained(f"The {config.model_type} config is not valid"):
        spec = (FAMILIES | TEXT_HALVES)[text.model_type](text)
        if config.model_type in WRAPPERS:
            spec = WRAPPERS[config.model_type](spec, config)
    check_sizes(spec)
    return spec


def lacking_setting(config: Config, max_context: int | None) -> str | None:
    """What makes a model of an optimized family run on transformers' code."""
    try:
        limit = describe(config).context_limit
    except Unsupported as error:
        return error.setting
    except ShardwiseError:  # transformers' code would do no better, and whoever needs the spec reports it
        return None
    if max_context and limit and max_context > limit and has_dynamic_rope(text_config_of(config)):
        return f"the rope_type 'dynamic' beyond {limit} tokens"
    return None


def _refuse_other_kinds_of_model(config: Config) -> None:
    settings = config.to_dict()
    if not settings.get("is_causal", True):
        raise ShardwiseError("The config sets is_causal to false, so the model cannot generate token by token.")
    if settings.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise ShardwiseError(
            "The config sets use_bidirectional_attention, so the model cannot generate token by token."
        )
    if settings.get("add_cross_attention"):
        raise Unsupported("add_cross_attention")
    if settings.get("per_layer_config") and FAMILIES.get(config.model_type) is not gemma4.gemma4:
        raise Unsupported("per_layer_config")


def check_sizes(spec: ModelSpec) -> None:
    for size in ("vocabulary", "hidden", "context"):
        check_integer(f"The config's {size} size", getattr(spec, size), 1)
    check_integer("The config's number of layers", len(spec.layers), 1)
    for sublayer in spec.sublayers:
        sublayer.check()
