"""Vision-language models: where their text model is, and what images ask of it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from shardwise.models.families.common import Config
from shardwise.models.families.qwen_vl import interleaved_axes, sectioned_axes
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.spec import ModelSpec

_GEMMA4_IMAGE_TOKENS = 1120  # the most that its processor can be set to


def text_config_of(config: Config) -> Config:
    """With the tie_word_embeddings that transformers obeys. Any other than a wrapper's is returned as it is."""
    if config.model_type not in WRAPPERS:
        return config
    text = copy.copy(config.text_config)
    text.tie_word_embeddings = getattr(owner_of_tie(config), "tie_word_embeddings", False)
    return text


def has_tower(config: Config) -> bool:
    """Not if only the text half of a wrapper was saved."""
    is_text_half = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return config.model_type in WRAPPERS and not is_text_half


def owner_of_tie(config: Config) -> Config:
    """The config of the class that has the output head."""
    return config if has_tower(config) and config.model_type != "llama4" else config.get_text_config()


def _plain(spec: ModelSpec, config: Config) -> ModelSpec:
    return spec


def _with_axes(
    axes_of: Callable[[list[int], int], tuple[int, ...]], default: list[int], spec: ModelSpec, config: Config
) -> ModelSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", default)

    def turned(mixer: AttentionSpec) -> AttentionSpec:
        return replace(mixer, rotary=replace(mixer.rotary, axes=axes_of(sections, len(mixer.rotary.frequencies))))

    return replace(_with_attention(spec, turned), also_needs=spec.also_needs | {"multi-section rotary positions"})


_qwen2_vl = partial(_with_axes, sectioned_axes, [16, 24, 24])
_qwen3_5 = partial(_with_axes, interleaved_axes, [11, 11, 10])


def _qwen3_vl(spec: ModelSpec, config: Config) -> ModelSpec:
    spec = _with_axes(interleaved_axes, [24, 20, 20], spec, config)
    return replace(spec, deepstack=min(len(config.vision_config.deepstack_visual_indexes), len(spec.layers)))


def _gemma3(spec: ModelSpec, config: Config) -> ModelSpec:
    spec = _with_attention(spec, lambda mixer: replace(mixer, two_way=True))
    # Unlike the text model's own class, the wrapper does not apply final_logit_softcapping.
    return replace(_two_way(spec, config.mm_tokens_per_image), logit_soft_cap=None)


def _gemma4(spec: ModelSpec, config: Config) -> ModelSpec:
    is_two_way = config.text_config.use_bidirectional_attention == "vision"
    spec = _reading_as(config.text_config.pad_token_id or 0, spec, config)
    return _two_way(spec, _GEMMA4_IMAGE_TOKENS) if is_two_way else spec


def _kimi_k25(spec: ModelSpec, config: Config) -> ModelSpec:
    """In saving, transformers gives the text model's layers the name of the tower's."""
    return replace(_reading_as(0, spec, config), renames=(*spec.renames, ("blocks.", "layers.")))


def _reading_as(token: int, spec: ModelSpec, config: Config) -> ModelSpec:
    ids = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio") if has_tower(config)]
    return replace(spec, read_as=tuple((each, token) for each in ids if each is not None))


def _two_way(spec: ModelSpec, tokens: int) -> ModelSpec:
    return replace(spec, two_way_tokens=tokens, also_needs=spec.also_needs | {"two-way attention within images"})


def _with_attention(spec: ModelSpec, change: Callable[[AttentionSpec], AttentionSpec]) -> ModelSpec:
    layers = (
        replace(each, mixer=change(each.mixer)) if isinstance(each.mixer, AttentionSpec) else each
        for each in spec.layers
    )
    return replace(spec, layers=tuple(layers))


# From the spec of the text model and the wrapper's config. A wrapper is optimized if its text model's type is.
WRAPPERS: dict[str, Callable[[ModelSpec, Config], ModelSpec]] = {
    "qwen2_vl": _qwen2_vl,
    "qwen2_5_vl": _qwen2_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
    "mistral3": _plain,
    "llama4": _plain,
    "kimi_k25": _kimi_k25,
}
