"""Reading an adapter's settings and its table of contents. Every tensor is accounted for."""

import re
from collections import defaultdict
from dataclasses import dataclass

from shardwise.checkpoint.adapters.settings import MERGE_IT, LoraSettings
from shardwise.checkpoint.catalog import list_file
from shardwise.checkpoint.dtypes import STORAGE
from shardwise.checkpoint.source import ADAPTER_CONFIG, ModelSource
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.errors import ShardwiseError

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPERS = re.compile(r"^base_model\.model\.|_orig_mod\.|\bbase_layer\.")
_LORA_PART = re.compile(r"(?P<module>.+?)\.(?P<part>lora_.+)")
_OF_LINEAR = ("lora_A.weight", "lora_B.weight")
_OF_TABLE = ("lora_embedding_A", "lora_embedding_B")
_BIAS = "lora_B.bias"


@dataclass(frozen=True)
class Update:
    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    bias: StoredTensor | None
    is_of_table: bool


@dataclass(frozen=True)
class Adapter:
    name: str
    settings: LoraSettings
    updates: dict[str, Update]  # by module
    replacements: dict[str, StoredTensor]  # whole tensors: modules_to_save, biases and embeddings


def read_settings(source: ModelSource) -> LoraSettings:
    if source.is_gguf:
        raise ShardwiseError(f"The adapter {source.name} is a GGUF file. Give the folder that PEFT saved.")
    given = source.read_json(ADAPTER_CONFIG)
    if given is None:
        raise ShardwiseError(f"The adapter {source.name} has no {ADAPTER_CONFIG}.{source.doubt(ADAPTER_CONFIG)}")
    return LoraSettings.read(given, source.name)


def read_adapter(source: ModelSource) -> Adapter:
    settings = read_settings(source)
    path = next(filter(None, map(source.find, _FILES)), None)
    if path is None:
        raise ShardwiseError(f"The adapter {source.name} has no {' or '.join(_FILES)}.{source.doubt(*_FILES)}")
    parts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    replacements: dict[str, StoredTensor] = {}
    for stored_name, tensor in list_file(path).items():
        name = _WRAPPERS.sub("", stored_name)
        found = _LORA_PART.fullmatch(name)
        if found and found["part"] not in (*_OF_LINEAR, *_OF_TABLE, _BIAS):
            raise ShardwiseError(f"{path} holds {name}, which shardwise does not apply. {MERGE_IT}")
        if tensor.dtype not in STORAGE:
            raise ShardwiseError(f"{name} in {path} has the dtype {tensor.dtype}, which is not supported.")
        table, key = (parts[found["module"]], found["part"]) if found else (replacements, name)
        if table.setdefault(key, tensor) != tensor:
            raise ShardwiseError(f"{path} holds {name} twice, under two spellings. Remove one.")
    if not parts:
        raise ShardwiseError(f"{path} holds no LoRA matrices, so the adapter matches nothing in the model.")
    return Adapter(source.name, settings, {each: _update(each, parts[each]) for each in parts}, replacements)


def _update(module: str, parts: dict[str, StoredTensor]) -> Update:
    if parts.keys() == set(_OF_TABLE):
        return Update(parts[_OF_TABLE[0]], parts[_OF_TABLE[1]], None, is_of_table=True)
    if parts.keys() - {_BIAS} == set(_OF_LINEAR):
        return Update(parts[_OF_LINEAR[0]], parts[_OF_LINEAR[1]], parts.get(_BIAS), is_of_table=False)
    raise ShardwiseError(f"The adapter has {', '.join(parts)} for {module}, and needs one A and one B. Save it again.")
