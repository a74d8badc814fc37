"""Finding a model's weight files, and listing the tensors in them."""

from pathlib import Path

from shardwise.checkpoint import safetensors_file
from shardwise.checkpoint.source import ModelSource
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.errors import ShardwiseError, explained

# In transformers' order of preference. Other files in the folder are left alone.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_LFS_POINTER = b"version https://git-lfs"


def read_catalog(source: ModelSource) -> dict[str, StoredTensor]:
    for entry in _ENTRY_FILES:
        if entry.endswith(".json"):
            if (index := source.read_json(entry)) is not None:
                return _list_shards(source, entry, index.get("weight_map"))
        elif path := source.find(entry):
            return _list_file(path)
    others = [path.name for path in Path(source.name).glob("*") if path.suffix in (".safetensors", ".bin")]
    found = f" It has {', '.join(sorted(others))}, but no index that names them." if others else ""
    raise ShardwiseError(f"{source.name} has no weights: none of {', '.join(_ENTRY_FILES)} is there.{found}")


def bytes_on_disk(source: ModelSource) -> int:
    """A quick guess at the size of the weights, from the files that are here already."""
    if (folder := source.local_folder()) is None:
        return 0
    patterns = ("model.safetensors", "model-*.safetensors", "pytorch_model*.bin")
    sizes = (sum(path.stat().st_size for path in folder.glob(each) if path.is_file()) for each in patterns)
    return next(filter(None, sizes), 0)


def _list_shards(source: ModelSource, index: str, files_by_tensor: object) -> dict[str, StoredTensor]:
    if not isinstance(files_by_tensor, dict):
        raise ShardwiseError(f"The {index} of {source.name} has no weight_map.")
    catalog: dict[str, StoredTensor] = {}
    for filename in sorted(set(map(str, files_by_tensor.values()))):
        path = source.find(filename)
        if path is None:
            raise ShardwiseError(f"{index} names {filename}, which {source.name} lacks. Download or copy it.")
        for name, tensor in _list_file(path).items():
            if name not in catalog or files_by_tensor.get(name) == filename:  # the index settles duplicates
                catalog[name] = tensor
    return catalog


def _list_file(path: Path) -> dict[str, StoredTensor]:
    with explained(f"{path} cannot be read"):
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ShardwiseError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if path.suffix == ".safetensors":
            return safetensors_file.list_tensors(path)
        from shardwise.checkpoint import torch_file

        return torch_file.list_tensors(path)
