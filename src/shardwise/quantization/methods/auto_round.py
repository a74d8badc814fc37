"""AutoRound. It packs as GPTQ, AWQ or compressed-tensors does, and any module may have settings of its own."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shardwise.quantization.methods.assembly import assemble
from shardwise.quantization.methods.awq import awq_matrix
from shardwise.quantization.methods.fp4 import FLOAT_MARKERS, float_matrix
from shardwise.quantization.methods.gptq import check_sizes, gptq_matrix
from shardwise.quantization.methods.stored_module import Reader, Settings, StoredModule, check_setting, groups_in
from shardwise.quantization.tensors import GroupedTensor

_LAYOUTS = {
    **dict.fromkeys(("auto", "auto_round:gptq", "auto_round:auto_gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:awq", "auto_round:auto_awq"), "awq"),
    **dict.fromkeys(("auto_round:llm_compressor", "auto_round:fp8_static"), "float"),
}
_OLD_BACKEND = re.compile(r"(auto_round:)?(auto_)?(gptq|awq)(:\w+)?")
_check = partial(check_setting, "auto-round")


def auto_round_reader(settings: Settings) -> Reader:
    layout = _layout_of(settings)
    usual = {"bits": 4, "group_size": 128, "sym": True, "checkpoint_format": layout, **_sizes_in(settings)}
    extra = settings.get("extra_config") or {}
    own = {name: each for name, stated in extra.items() if (each := usual | _sizes_in(stated))["bits"] < 16}
    for name in ("rotation_config", "hadamard_config", "spinquant_config"):
        for stated in (settings, *extra.values()):
            _check(name, stated.get(name))
    distinct = list({tuple(each.values()): each for each in (usual, *own.values())}.values())
    if layout != "float":
        for each in distinct:
            check_sizes("auto-round", each, (4,) if layout == "awq" else (4, 8))

    def build(parts: StoredModule) -> GroupedTensor:
        if layout == "float":
            return float_matrix(parts)
        chosen = _choose(parts, distinct, own, layout)
        return awq_matrix(parts, chosen) if layout == "awq" else gptq_matrix(parts, chosen)

    kinds = () if layout == "float" else {f"int{each['bits']}" for each in distinct}
    return Reader(partial(assemble, markers=FLOAT_MARKERS if layout == "float" else ["qweight"], build=build), kinds)


def _layout_of(settings: Settings) -> str:
    packing = settings.get("packing_format")
    if packing is None:  # early versions named a kernel instead
        backend = settings.get("backend") or "auto"
        if found := _OLD_BACKEND.fullmatch(backend):
            return found[3]
        _check("backend", backend, ("auto",))
        return "gptq"
    _check("packing_format", packing, _LAYOUTS)
    return _LAYOUTS[packing]


def _sizes_in(settings: Settings) -> dict[str, Any]:
    return {name: settings[name] for name in ("bits", "group_size", "sym") if settings.get(name) is not None}


def _choose(parts: StoredModule, distinct: Sequence[Settings], own: Mapping[str, Settings], layout: str) -> Settings:
    """By its tensors' shapes, since extra_config may spell a module's name otherwise. The name settles a tie."""
    fitting = [each for each in distinct if _fits(parts, each, layout)]
    if len({(each["bits"], each["group_size"]) for each in fitting}) > 1:
        matches = (each for name, each in own.items() if re.search(name, parts.module) and each in fitting)
        return own.get(parts.module) or next(matches, fitting[0])
    return next(iter(fitting), distinct[0])


def _fits(parts: StoredModule, settings: Settings, layout: str) -> bool:
    words, scales, zeros = (parts.shape_of(part) for part in ("qweight", "scales", "qzeros"))
    if not len(words) == len(scales) == len(zeros) == 2:
        return False
    per_word, size = 32 // settings["bits"], settings["group_size"]
    inputs = words[0] if layout == "awq" else words[0] * per_word
    return zeros == (1 if size == -1 else groups_in(inputs, size), groups_in(scales[1], per_word))
