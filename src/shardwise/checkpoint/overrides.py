"""Applying config_overrides to the contents of a config.json."""

import copy
from collections.abc import Mapping
from typing import Any

from shardwise.errors import InvalidArgument

# Older spellings that transformers folds into rope_parameters, and their names there.
_ROPE_SPELLINGS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}
_ROPE_DICTS = ("rope_scaling", "rope_parameters")
_BESIDE_SCALING = {*_ROPE_SPELLINGS, "mrope_section", "mrope_interleaved", "llama_4_scaling_beta"}  # in those
# BLOOM's and LFM2's, which win over the usual names.
_OLD_SPELLINGS = {"n_embed": "hidden_size", "block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}
_OPTIONAL = ("head_dim", "quantization_config", "attn_implementation")
# A saved config has these lists by layer, which would hide a change to the settings that they derive from.
_DERIVED_FROM = {
    "layer_types": {
        *("use_sliding_window", "max_window_layers", "sliding_window_pattern", "full_attention_interval"),
        *("full_attn_idxs", "no_rope_layers", "no_rope_layer_interval"),
    },
    "mlp_layer_types": {"first_k_dense_replace"},
    "indexer_types": {"index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"},
    "no_rope_layers": {"no_rope_layer_interval"},
}
_LAYER_PATTERNS = ("layers_block_type", "hybrid_override_pattern")  # whose length is Nemotron-H's number of layers


def overridden(settings: dict[str, Any], overrides: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """The settings with each override in force, whichever spelling the file and the override use."""
    return _with_parts(settings, overrides, config_class.from_dict(copy.deepcopy(settings))) if overrides else settings


def _with_parts(settings: dict[str, Any], overrides: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """A part, such as a text_config, keeps the settings that its overrides do not name."""
    parts = {name: each for name, each in vars(config).items() if hasattr(each, "model_type")}
    own, by_part = {}, {name: dict[str, Any]() for name in parts}
    for name, value in overrides.items():
        if name in parts and isinstance(value, Mapping) and value.get("model_type") in (None, parts[name].model_type):
            by_part[name] |= value
            continue
        is_of_text = "text_config" in parts and _is_model_setting(name, parts["text_config"])
        if is_of_text:
            by_part["text_config"].setdefault(name, value)
        if not is_of_text or (name in vars(config) and name not in (*_ROPE_SPELLINGS, *_ROPE_DICTS)):
            own[name] = value
    merged = _with_own(settings, own, config)
    for name, part in parts.items():
        if by_part[name] and name not in own:
            merged[name] = _with_parts(settings.get(name) or part.to_dict(), by_part[name], part)
    return merged


def _is_model_setting(name: str, config: Any) -> bool:
    """Unlike those that every config has, such as the dtype and the labels."""
    from transformers import PreTrainedConfig

    if name in (*_ROPE_SPELLINGS, *_ROPE_DICTS):
        return "rope_parameters" in vars(config)
    return name in {*vars(config), *config.attribute_map} and not hasattr(PreTrainedConfig(), name)


def _with_own(settings: dict[str, Any], overrides: Mapping[str, Any], config: Any) -> dict[str, Any]:
    rope = dict(getattr(config, "rope_parameters", None) or {})
    merged, aliases = dict(settings), _OLD_SPELLINGS | config.attribute_map
    by_layer_type = any(isinstance(each, dict) for each in rope.values())
    if "rotary_dim" in overrides:  # from which MiniMax-M2 derives this
        rope.pop("partial_rotary_factor", None)
    for name, value in overrides.items():
        if by_layer_type and name.startswith("rope_") and name != "rope_parameters":
            raise InvalidArgument(f"Override rope_parameters, by layer type, instead of {name}. It is now {rope}.")
        if rope and name in _ROPE_SPELLINGS:
            rope[_ROPE_SPELLINGS[name]] = value
        elif rope and name in _ROPE_DICTS:
            rope = {key: kept for key, kept in rope.items() if key in _BESIDE_SCALING or by_layer_type} | (value or {})
        elif name in (*settings, *vars(config), *_OPTIONAL) or hasattr(config, name):
            attribute = aliases.get(name, name)
            merged = {key: kept for key, kept in merged.items() if aliases.get(key, key) != attribute}
            merged[attribute] = value
        else:
            raise InvalidArgument(f"config_overrides names {name!r}, which a {config.model_type} config lacks.")
    if "num_labels" in overrides and "id2label" not in overrides and config.num_labels != overrides["num_labels"]:
        merged = {name: value for name, value in merged.items() if name not in ("id2label", "label2id")}
    elif "id2label" in overrides and "label2id" not in overrides:
        merged["label2id"] = {label: int(index) for index, label in overrides["id2label"].items()}
    if rope:
        merged = {name: value for name, value in merged.items() if name not in (*_ROPE_SPELLINGS, "rope_scaling")}
        merged["rope_parameters"] = rope
    return merged | _by_layer(merged, overrides)


def _by_layer(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those with an entry for each layer: cut to the number of layers, or None for transformers to derive again."""
    layers, changed = overrides.get("num_hidden_layers", 0), dict[str, Any]()
    for name in (*_DERIVED_FROM, *_LAYER_PATTERNS):
        if not (entries := settings.get(name)) or name in overrides:
            continue
        if name in _LAYER_PATTERNS and layers > len(entries):
            raise InvalidArgument(f"config_overrides asks for {layers} layers, so it must give the {name} too.")
        is_stale = layers > len(entries) or overrides.keys() & _DERIVED_FROM.get(name, ())
        changed[name] = None if is_stale else entries[: layers or None]
    if layers and isinstance(entries := settings.get("per_layer_config"), dict) and "per_layer_config" not in overrides:
        changed["per_layer_config"] = {index: each for index, each in entries.items() if int(index) < layers}
    return changed
