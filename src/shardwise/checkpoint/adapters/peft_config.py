"""The settings of any adapter but a plain LoRA, as PEFT's own config."""

import dataclasses
import warnings
from typing import Any

import peft

from shardwise.checkpoint.adapters.settings import MERGE_IT, is_set
from shardwise.errors import ShardwiseError, explained

# Others learn a prompt, or derive tensors from the base weights as they are put on, which are absent then.
_METHODS = (
    *("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "VBLORA", "RANDLORA", "DELORA", "GRALORA"),
    *("FOURIERFT", "WAVEFT", "HRA", "HIRA", "MISS", "SHIRA", "ROAD", "C3A", "LN_TUNING", "TRAINABLE_TOKENS"),
)
# These starts change the base weights, by data or by chance, so that the change cannot be made again.
_WITHOUT_ITS_BASE = ("loftq", "corda", "astra", "lora_ga", "pissa_niter")
_NOT_IN_WEIGHTS = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")


def read_config(given: dict[str, Any], adapter: str) -> Any:
    """Refuses what no merged weights can stand for."""
    if (kind := given.get("peft_type")) not in _METHODS:
        raise ShardwiseError(
            f"The adapter {adapter} has the peft_type {kind!r}, which shardwise cannot merge. "
            f"These it can: {', '.join(_METHODS)}."
        )
    config_class: Any = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    known = {each.name for each in dataclasses.fields(config_class)}
    if unknown := [name for name, value in given.items() if name not in known and is_set(value)]:
        raise ShardwiseError(f"The adapter {adapter} sets {', '.join(unknown)}, which PEFT lacks. Upgrade peft.")
    if str(start := given.get("init_lora_weights")).startswith(_WITHOUT_ITS_BASE):
        raise ShardwiseError(
            f"The adapter {adapter} has init_lora_weights={start!r}, so it belongs to changed base weights. {MERGE_IT}"
        )
    if named := [name for name in _NOT_IN_WEIGHTS if given.get(name)]:
        raise ShardwiseError(f"The adapter {adapter} sets {', '.join(named)}, which no merged weights can stand for.")
    with explained(f"The settings of the adapter {adapter} are not valid"), warnings.catch_warnings(action="ignore"):
        return config_class(**{name: given[name] for name in known & given.keys()} | {"inference_mode": True})
