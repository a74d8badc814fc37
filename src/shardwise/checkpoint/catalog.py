"""Finding a model's weight files, and listing the tensors in them."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.checkpoint import safetensors_file
from shardwise.checkpoint.foreign import deepspeed, neuronx
from shardwise.checkpoint.index_paths import find_listed_weights
from shardwise.checkpoint.latent_halves import listed_whole
from shardwise.checkpoint.manifest import check_saved_files
from shardwise.checkpoint.partial_file import PartialFile
from shardwise.checkpoint.source import WEIGHT_FILES, ModelSource
from shardwise.checkpoint.wrapped import is_of_tower
from shardwise.errors import ShardwiseError, explained
from shardwise.quantization.methods.registry import reader_for
from shardwise.quantization.methods.saved import read_saved
from shardwise.quantization.schemes import SCHEME_BITS
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.dtypes import MODEL_DTYPES, READABLE, STORAGE
from shardwise.tensors.sources import Catalog, ListedTensor
from shardwise.tensors.stored import StoredTensor

_LFS_POINTER = b"version https://git-lfs"


def read_catalog(source: ModelSource, config: Any) -> Catalog:
    """Without any adapter that lies beside the weights."""
    if source.is_gguf:
        return listed_whole(source.gguf.read_catalog())
    check_saved_files(source)
    stored = dict(_list_weights(source, config))
    # A published tower is assembled only when it is loaded, so that text runs however the tower is quantized.
    tower = {name: stored.pop(name) for name in list(stored) if is_of_tower(name)}
    catalog = reader_for(config).assemble(stored) | read_saved(tower)
    source.check_unchanged()
    return listed_whole(catalog)


def _list_weights(source: ModelSource, config: Any) -> Mapping[str, ListedTensor]:
    named = getattr(config, "transformers_weights", None)
    entries = (str(named),) if named else WEIGHT_FILES
    for entry in entries:
        if entry.endswith(".json"):
            if (index := source.read_json(entry)) is not None:
                return _list_shards(source, entry, index.get("weight_map"))
        elif path := source.find_weights([entry])[0]:
            return list_file(path)
    if (listing := source.read_json(neuronx.LISTING)) is not None:
        return neuronx.list_tensors(source, listing)
    if (listing := source.read_json(deepspeed.LISTING)) is not None:
        return deepspeed.list_tensors(source, listing, config)
    others = [path.name for path in Path(source.name).glob("*") if path.suffix in (".safetensors", ".bin")]
    found = f" It has {', '.join(sorted(others))}, but no index that names them." if others else ""
    raise ShardwiseError(
        f"No weights were found for {source.name}: none of {', '.join(entries)}.{found}{source.doubt(*entries)}"
    )


def stored_dtype(tensors: Catalog) -> str:
    """That of most weights. If they are all quantized, a 16-bit one, which has the integer kernels."""
    weights: Counter[str] = Counter()
    for each in tensors.values():
        if len(each.shape) == 2 and not isinstance(each, QuantizedTensor):
            weights[each.dtype] += math.prod(each.shape)
    dtype = max(weights, key=weights.__getitem__, default="bfloat16")
    return dtype if dtype in MODEL_DTYPES else "float32"


def guess_weight_bytes(source: ModelSource, dtype: str, quantize: str | None) -> int:
    """From safetensors files that need no download, and without importing torch. 0 if there is no telling."""
    folder = source.local_folder()
    if folder is None:
        return 0
    with contextlib.suppress(ShardwiseError, KeyError):  # the real reading reports these
        local = ModelSource(str(folder.absolute()))
        config = local.read_json("config.json") or {}
        stated = (config.get("dtype") or config.get("torch_dtype")) if dtype == "auto" else dtype
        files = list(folder.glob("model.safetensors")) or folder.glob("model-*.safetensors")
        tensors = [
            tensor
            for path in files
            for name, tensor in list_file(path).items()
            if len(tensor.shape) > 1 and not is_of_tower(name)
            if not (name == "lm_head.weight" and config.get("tie_word_embeddings", True))
        ]
        if "quantization_config" in config | (config.get("text_config") or {}) or local.find("hf_quant_config.json"):
            return sum(math.prod(each.shape) * READABLE[each.dtype].itemsize for each in tensors)
        if quantize:
            return int(sum(math.prod(each.shape) for each in tensors) * SCHEME_BITS[quantize] / 8)
        return sum(math.prod(each.shape) * STORAGE[str(stated or each.dtype)].itemsize for each in tensors)
    return 0


def _list_shards(source: ModelSource, index: str, files_by_tensor: object) -> dict[str, StoredTensor]:
    if not isinstance(files_by_tensor, dict):
        raise ShardwiseError(f"The {index} of {source.name} has no weight_map.")
    catalog: dict[str, StoredTensor] = {}
    filenames = sorted(set(map(str, files_by_tensor.values())))
    for filename, path in zip(filenames, find_listed_weights(source, index, filenames), strict=True):
        for name, tensor in list_file(path).items():
            if name not in catalog or files_by_tensor.get(name) == filename:  # the index settles duplicates
                catalog[name] = tensor
    return catalog


def list_file(path: Path | PartialFile) -> dict[str, StoredTensor]:
    if isinstance(path, PartialFile):
        with explained(f"{path.url} cannot be read"):
            return safetensors_file.list_partial(path)
    with explained(f"{path} cannot be read"):
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ShardwiseError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if path.suffix == ".safetensors":
            return safetensors_file.list_tensors(path)
        from shardwise.checkpoint import torch_file

        return torch_file.list_tensors(path)
