"""The adapter_config.json of a plain LoRA, read as PEFT reads it."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any, Self

from shardwise.errors import ShardwiseError, check_integer, check_number

MERGE_IT = "Merge it with PEFT's merge_and_unload, and run the result."
OTHER_MODEL = "Is it for another model?"

_WITHOUT_EFFECT = {
    # Where the adapter came from.
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    # How it was trained.
    *("inference_mode", "lora_dropout", "runtime_config", "eva_config", "velora_config"),
    # Read only with a setting that is not plain.
    *("megatron_core", "qalora_group_size", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    # These decide which tensors are saved, and every tensor is applied.
    *("bias", "lora_bias"),
    "fan_in_fan_out",  # PEFT overrules it by the kind of layer
    "init_lora_weights",
}
# The others, such as PiSSA, subtract from the base weights, which takes PEFT.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


@dataclass(frozen=True)
class LoraSettings:
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    target_modules: str | list[str] = "all-linear"
    exclude_modules: str | list[str] = field(default_factory=list)
    modules_to_save: list[str] = field(default_factory=list)
    ensure_weight_tying: bool = False
    layers_to_transform: int | list[int] = field(default_factory=list)
    layers_pattern: str | list[str] = field(default_factory=list)

    @classmethod
    def read(cls, given: dict[str, Any], adapter: str) -> Self:
        """Refuses whatever goes beyond a plain LoRA."""
        if (kind := given.get("peft_type")) != "LORA":
            raise ShardwiseError(f"The adapter {adapter} has the peft_type {kind!r}, and only LORA is supported.")
        if refused := _beyond_plain(given):
            named = ", ".join(f"{name}={given[name]!r}" for name in refused)
            raise ShardwiseError(f"The adapter {adapter} sets {named}, which is not supported.")
        return cls.of(given)

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        return cls(**{each.name: given[each.name] for each in fields(cls) if given.get(each.name) is not None})

    @property
    def names_its_targets(self) -> bool:
        """Otherwise PEFT chose them by the model's class."""
        return self.target_modules != "all-linear"

    def rank(self, module: str) -> int:
        return check_integer("The adapter's r", _by_pattern(self.rank_pattern, module, self.r), 1)

    def scale(self, module: str) -> float:
        alpha = check_number("The adapter's lora_alpha", _by_pattern(self.alpha_pattern, module, self.lora_alpha))
        return alpha / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def has_own_copy(self, module: str) -> bool:
        """PEFT puts a copy in the place of such a module, so it shares nothing with one that it was tied to."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def targets(self, module: str) -> bool:
        is_saved = any(re.match(rf"(^|.*\.){name}($|\..*)", module) for name in self.modules_to_save)
        if is_saved or _is_among(self.exclude_modules, module):
            return False
        if isinstance(self.target_modules, str):
            return not self.names_its_targets or _is_among(self.target_modules, module)
        return module in self.target_modules or (_is_among(self.target_modules, module) and self._takes_layer(module))

    def _takes_layer(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern
        if layers == []:
            return True
        names = [lists] if lists and isinstance(lists, str) else lists
        patterns = [rf"(?:^|.*?\.){name}\.(?P<layer>\d+)\." for name in names] or [r".*?\.[^.]*\.(?P<layer>\d+)\."]
        found = next(filter(None, (re.match(pattern, module) for pattern in patterns)), None)
        return found is not None and int(found["layer"]) in ([layers] if isinstance(layers, int) else layers)


def is_plain_lora(given: dict[str, Any]) -> bool:
    return given.get("peft_type") == "LORA" and not _beyond_plain(given)


def _beyond_plain(given: dict[str, Any]) -> list[str]:
    known = {each.name for each in fields(LoraSettings)} | _WITHOUT_EFFECT
    others = [name for name, value in given.items() if name not in known and is_set(value)]
    return others + ["init_lora_weights"] * (given.get("init_lora_weights", True) not in _PLAIN_STARTS)


def is_set(value: object) -> bool:
    return value is not None and value is not False and value not in ([], {})


def _by_pattern(values: dict[str, Any], module: str, default: Any) -> Any:
    return next((value for pattern, value in values.items() if re.match(rf"(.*\.)?({pattern})$", module)), default)


def _is_among(names: str | list[str], module: str) -> bool:
    """A lone string is a regular expression, and a list holds the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)
