"""Guessing from a quantization_config alone which matrices a checkpoint has quantized, and how."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.methods.registry import reader_for
from shardwise.quantization.methods.stored_module import Settings

_USUAL = {
    "int4": QuantFormat("int4", has_zeros=True),
    "int8": QuantFormat("int8", has_zeros=True),
    "fp8": QuantFormat("fp8", "float32"),
    "nf4": QuantFormat("nf4", "float32"),
    "mxfp4": QuantFormat("mxfp4", "e8m0"),
    "nvfp4": QuantFormat("nvfp4", "e4m3_pair"),
}
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")


def expected_formats(config: Any, weights: Iterable[str], of_mixers: Collection[str]) -> dict[str, QuantFormat]:
    """Where a checkpoint has several formats, its mixers usually have the widest and the rest the narrowest."""
    settings = config.quantization_config
    kinds = reader_for(config).kinds or _kinds_of_groups(settings)
    if not (formats := sorted((_USUAL[kind] for kind in kinds), key=lambda each: each.block_bytes)):
        return {}
    is_skipped = cache(re.compile("|".join(_skipped(settings)) or "^$").search)
    return {
        name: formats[-1 if name in of_mixers else 0]
        for name in weights
        if not is_skipped(_EXPERT_NUMBER.sub("0", name).removesuffix(".weight"))
    }


def _kinds_of_groups(settings: Settings) -> set[str]:
    """Those of compressed-tensors. The FP4 formats are about as large as each other."""
    schemes = filter(None, (group.get("weights") for group in (settings.get("config_groups") or {}).values()))
    floats = {4: "nvfp4", 8: "fp8"}
    return {
        floats[each.get("num_bits", 8)] if each.get("type") == "float" else f"int{each.get('num_bits', 8)}"
        for each in schemes
    }


def _skipped(settings: Settings) -> list[str]:
    """Regular expressions for the modules, by their names in a bare text model."""
    patterns = [each[2:] for each in settings.get("dynamic") or () if each.startswith("-:")]
    for entry in (each for name in _SKIP_LISTS for each in settings.get(name) or ()):
        glob = re.escape(entry.replace("language_model.", "")).replace(r"\*", ".*")
        patterns.append(entry[3:] if entry.startswith("re:") else rf"(?:^|\.){glob}(?:\.|$)")
    return patterns
