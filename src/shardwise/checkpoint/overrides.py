"""Applying config_overrides to the contents of a config.json."""

import copy
from typing import Any

from shardwise.errors import InvalidArgument

# Older spellings that transformers folds into rope_parameters, and their names there.
_ROPE_SPELLINGS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}
_OPTIONAL = ("head_dim", "quantization_config", "attn_implementation")
# A saved config lists its layer_types, which would hide a change to these.
_SOURCES_OF_LAYER_TYPES = {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}


def overridden(settings: dict[str, Any], overrides: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """The settings with each override in force, whichever spelling the file and the override use."""
    if not overrides:
        return settings
    config = config_class.from_dict(copy.deepcopy(settings))
    rope = dict(getattr(config, "rope_parameters", None) or {})
    merged, aliases = dict(settings), {"n_embed": "hidden_size", **config.attribute_map}  # BLOOM's old spelling
    by_layer_type = any(isinstance(each, dict) for each in rope.values())
    for name, value in overrides.items():
        if by_layer_type and name.startswith("rope_") and name != "rope_parameters":
            raise InvalidArgument(f"Override rope_parameters, by layer type, instead of {name}. It is now {rope}.")
        if rope and name in _ROPE_SPELLINGS:
            rope[_ROPE_SPELLINGS[name]] = value
        elif rope and name in ("rope_scaling", "rope_parameters"):
            rope = {key: kept for key, kept in rope.items() if key in _ROPE_SPELLINGS or by_layer_type} | (value or {})
        elif name in settings or hasattr(config, name) or name in _OPTIONAL:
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
    if merged.get("layer_types") and "layer_types" not in overrides:
        layers = merged.get("num_hidden_layers", config.num_hidden_layers)
        derived = overrides.keys() & _SOURCES_OF_LAYER_TYPES or layers > len(merged["layer_types"])
        merged["layer_types"] = None if derived else merged["layer_types"][:layers]
    return merged
