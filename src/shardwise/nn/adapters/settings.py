"""Which of PEFT's methods and settings give one process's results on a mesh."""

import dataclasses
from typing import Any

import peft

from shardwise.errors import InvalidArgument

_EXACT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_dropout", "inference_mode"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "bias", "lora_bias", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size"),  # read only with a setting that is refused
}
_STARTS = (True, False, "gaussian", "orthogonal")  # the others read the base weights or the data


def inexact_setting(config: Any) -> str | None:
    """The first that is not supported, in words."""
    if config.peft_type != peft.PeftType.LORA:
        return f"the method {peft.PeftType(config.peft_type).value}"
    usual = peft.LoraConfig()
    for name in [*(each.name for each in dataclasses.fields(usual) if each.name not in _EXACT), "_custom_modules"]:
        value = getattr(config, name, None)
        if value not in _STARTS if name == "init_lora_weights" else value and value != getattr(usual, name):
            return f"{name}={value!r}"
    return None


def refusal(what: str, advice: str = "Use a LoraConfig without it.") -> InvalidArgument:
    return InvalidArgument(f"On a mesh, PEFT cannot be used with {what}. {advice}")
