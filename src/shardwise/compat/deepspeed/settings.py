"""The options of `init_inference`, from its keywords and its config, under one name each."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.backends.platform import Platform
from shardwise.backends.registry import platform_of
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_keywords, explained
from shardwise.tensors.dtypes import dtype_name

_ALIASES = {
    "args": "config",
    "ckpt_config": "checkpoint_config",
    "expert_group": "ep_group",
    "expert_mp_group": "ep_mp_group",
    "injection_dict": "injection_policy",
    "kernel_inject": "replace_with_kernel_inject",
    "max_out_tokens": "max_tokens",
    "min_out_tokens": "min_tokens",
    "tm": "triangular_masking",
    "tp": "tensor_parallel",
}
_IN_TENSOR_PARALLEL = ("tp_size", "enabled", "tp_grain_size", "mpu", "tp_group")
_IN_LISTING = ("base_dir", "checkpoints", "dtype", "mp_size", "parallelization", "tp_size", "type", "version")
_HONOURED = (
    *("base_dir", "checkpoint", "devices", "dtype", "injection_policy", "max_tokens", "mp_size"),
    *("replace_with_kernel_inject", "save_mp_checkpoint_path", "tensor_parallel", "triangular_masking"),
)
_TUNING = (
    *("enable_cuda_graph", "keep_module_on_host", "min_tokens", "replace_method", "return_tuple", "set_empty_params"),
    *("training_mp_size", "transposed_mode", "triton_autotune", "use_triton", "zero"),
)
_GROUPS = "Give mp_size alone."
_EXPERTS = "It is for DeepSpeed's own MoE layers. transformers' experts are split without it."
# With the values that ask for nothing, besides None.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "checkpoint_config": (({},), "Give checkpoint, base_dir and save_mp_checkpoint_path themselves."),
    "config": (({},), "The model's own config is used."),
    "ep_group": ((), _EXPERTS),
    "ep_mp_group": ((), _EXPERTS),
    "ep_size": ((1,), _EXPERTS),
    "injection_policy_tuple": ((), "Give injection_policy, or neither."),
    "moe": ((False, {}, {"enabled": False}), _EXPERTS),
    "moe_experts": (([1],), _EXPERTS),
    "moe_type": (("standard",), _EXPERTS),
    "mpu": ((), _GROUPS),
    "quant": (({}, {"enabled": False}), "dtype=torch.int8 quantizes in blocks of 32 weights, and takes no settings."),
}
_DTYPES = {
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16", "bfloat"], "bfloat16"),
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
    "int8": "int8",
}


@dataclass(frozen=True)
class InferenceSettings:
    ranks: int
    dtype: str  # may be int8
    devices: Any
    kernels: bool | None  # replace_with_kernel_inject, if it is given
    triangular_masking: bool
    max_tokens: int | None
    policy: Any
    checkpoint: Any
    base_dir: Any
    save_to: Any
    unused: list[str]

    @property
    def platform(self) -> Platform:
        return platform_of(self.devices)


def read_settings(config: object, keywords: Mapping[str, Any]) -> InferenceSettings:
    stated = {} if config is None else read_document("config", config)
    saved: Mapping[str, Any] = {}
    if "checkpoints" in stated:  # what a save wrote; the keywords may change its rank count and dtype
        saved, stated = stated, {name: value for name, value in stated.items() if name not in _IN_LISTING}
    listing = [("checkpoint", config)] if saved else []
    given = _merged(_under_one_name([*listing, *stated.items(), *keywords.items()]))
    ranks = given.get("mp_size", saved.get("tp_size", saved.get("mp_size", 1)))
    for name, (neutral, advice) in (_REFUSED | {"tp_group": ((), _GROUPS)}).items():
        if name in given and given[name] not in neutral:
            raise InvalidArgument(f"{name}={given[name]!r} is not supported. {advice}")
    for switch in given.keys() & {"replace_with_kernel_inject", "triangular_masking"}:
        check_choice(switch, given[switch], (True, False))
    return InferenceSettings(
        ranks=check_integer("mp_size, or tp_size,", ranks, 1),
        dtype=given.get("dtype") or _dtype_name(saved.get("dtype", "float16")),  # DeepSpeed's default
        devices=given.get("devices", "auto"),
        kernels=bool(given["replace_with_kernel_inject"]) if "replace_with_kernel_inject" in given else None,
        triangular_masking=given.get("triangular_masking", True),
        max_tokens=check_integer("max_tokens", given["max_tokens"], 2) if "max_tokens" in given else None,
        policy=given.get("injection_policy"),
        checkpoint=given.get("checkpoint"),
        base_dir=given.get("base_dir"),
        save_to=given.get("save_mp_checkpoint_path"),
        unused=[name for name in given if name in (*_TUNING, "enabled", "tp_grain_size")],
    )


def read_document(name: str, given: object) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InvalidArgument(f"{name} must be a dict or the path of a JSON file, not {given!r}.")
    with explained(f"The {name} {given} cannot be read as a JSON object", InvalidArgument):
        return {**json.loads(Path(given).read_bytes())}


def _under_one_name(options: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for spelling, value in options:
        check_keywords([str(spelling)], {*_HONOURED, *_TUNING, *_REFUSED, *_ALIASES}, are_ours=False)
        name = _ALIASES.get(spelling, spelling)
        if value is None:
            continue
        if name != "tensor_parallel":
            yield name, _dtype_name(value) if name == "dtype" else value
        elif isinstance(value, Mapping):
            check_keywords(map(str, value), _IN_TENSOR_PARALLEL)
            yield from (("mp_size" if key == "tp_size" else key, each) for key, each in value.items())
        else:
            raise InvalidArgument(f'{spelling} must be a dict such as {{"tp_size": 2}}, not {value!r}.')


def _merged(options: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for name, value in options:
        if value is not None and merged.setdefault(name, value) != value:
            raise InvalidArgument(f"{name} is given as both {merged[name]!r} and {value!r}. Leave one out.")
    return merged


def _dtype_name(dtype: object) -> str:
    if (name := _DTYPES.get(dtype_name(dtype))) is None:
        raise InvalidArgument(f"dtype must be torch.float32, float16, bfloat16 or int8, not {dtype!r}.")
    return name
