"""Reading an adapter's settings and its table of contents. Every tensor is accounted for."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.checkpoint.adapters.settings import LoraSettings, is_plain_lora
from shardwise.checkpoint.catalog import list_file
from shardwise.checkpoint.names import some_of
from shardwise.checkpoint.scratch import Scratch
from shardwise.checkpoint.source import ADAPTER_CONFIG, ModelSource
from shardwise.errors import ShardwiseError
from shardwise.logger import warn
from shardwise.tensors.dtypes import READABLE, STORAGE
from shardwise.tensors.sources import same_values
from shardwise.tensors.stored import StoredTensor

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\b(_orig_mod|base_layer|token_adapter|original_module)\.|\bmodules_to_save\.(default\.)?"
)
_LORA_PART = re.compile(r"(?P<module>.+?)\.(?P<part>lora_.+)")
_OF_LINEAR = ("lora_A.weight", "lora_B.weight")
_OF_TABLE = ("lora_embedding_A", "lora_embedding_B")
_BIAS = "lora_B.bias"


@dataclass(frozen=True)
class LoraUpdate:
    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    bias: StoredTensor | None
    is_of_table: bool


@dataclass(frozen=True)
class Adapter:
    source: ModelSource
    config: dict[str, Any]  # adapter_config.json
    path: Path
    tensors: dict[str, StoredTensor]  # as they were saved
    named_tensors: dict[str, StoredTensor]  # without PEFT's wrappers in the names
    updates: dict[str, LoraUpdate]  # of a plain LoRA, by module
    scratch: Scratch = field(default_factory=Scratch)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def settings(self) -> LoraSettings:
        return LoraSettings.of(self.config)

    @property
    def replacements(self) -> dict[str, StoredTensor]:
        """Whole tensors: modules_to_save, biases and embeddings. Other methods' own tensors are among them."""
        return {name: each for name, each in self.named_tensors.items() if not _LORA_PART.fullmatch(name)}


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def read_settings(source: ModelSource) -> dict[str, Any]:
    if source.is_gguf:
        raise ShardwiseError(f"The adapter {source.name} is a GGUF file. Give the folder that PEFT saved.")
    given = source.read_json(ADAPTER_CONFIG)
    if given is None:
        raise ShardwiseError(f"The adapter {source.name} has no {ADAPTER_CONFIG}.{source.doubt(ADAPTER_CONFIG)}")
    if not given.get("peft_type"):
        raise ShardwiseError(f"The {ADAPTER_CONFIG} of {source.name} has no peft_type, so PEFT did not save it.")
    if not is_plain_lora(given):
        from shardwise.checkpoint.adapters.peft_config import read_config  # peft takes seconds to import

        read_config(given, source.name)
    return given


def read_adapter(source: ModelSource) -> Adapter:
    config = read_settings(source)
    path = next(filter(None, map(source.find, _FILES)), None)
    if path is None:
        raise ShardwiseError(f"The adapter {source.name} has no {' or '.join(_FILES)}.{source.doubt(*_FILES)}")
    tensors, is_plain = list_file(path), is_plain_lora(config)
    if of_trl := [name for name in tensors if plain_name(name).startswith("v_head.")]:
        warn(f"The model does not use {some_of(of_trl)} of the adapter.")
    tensors = {name.replace("_orig_mod.", ""): each for name, each in tensors.items() if name not in of_trl}
    named: dict[str, StoredTensor] = {}
    for stored_name, tensor in tensors.items():
        name = plain_name(stored_name)
        if tensor.dtype not in (STORAGE if is_plain else READABLE):
            raise ShardwiseError(f"{name} in {path} has the dtype {tensor.dtype}, which is not supported.")
        if ".original_module." in stored_name:  # modules_to_save trained a copy of it
            continue
        is_nested = not is_plain and ".lora_" in name  # target_parameters wraps a module once for each parameter
        if not same_values(named.setdefault(name, tensor), tensor) and not is_nested:
            raise ShardwiseError(f"{path} holds {name} twice, under two spellings. Remove one.")
    return Adapter(source, config, path, tensors, named, _updates(named, path) if is_plain else {})


def _updates(tensors: dict[str, StoredTensor], path: Path) -> dict[str, LoraUpdate]:
    parts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for found in filter(None, map(_LORA_PART.fullmatch, tensors)):
        if found["part"] not in (*_OF_LINEAR, *_OF_TABLE, _BIAS):
            raise ShardwiseError(f"{path} holds {found[0]}, which its {ADAPTER_CONFIG} does not account for.")
        parts[found["module"]][found["part"]] = tensors[found[0]]
    if not parts:
        raise ShardwiseError(f"{path} holds no LoRA matrices, so the adapter matches nothing in the model.")
    return {module: _update(module, each) for module, each in parts.items()}


def _update(module: str, parts: dict[str, StoredTensor]) -> LoraUpdate:
    if parts.keys() == set(_OF_TABLE):
        return LoraUpdate(parts[_OF_TABLE[0]], parts[_OF_TABLE[1]], None, is_of_table=True)
    if parts.keys() - {_BIAS} == set(_OF_LINEAR):
        return LoraUpdate(parts[_OF_LINEAR[0]], parts[_OF_LINEAR[1]], parts.get(_BIAS), is_of_table=False)
    raise ShardwiseError(f"The adapter has {', '.join(parts)} for {module}, and needs one A and one B. Save it again.")
