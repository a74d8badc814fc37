"""What `save_pretrained_split` of transformers-neuronx writes: a file for each whole tensor."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardwise.checkpoint.index_paths import find_listed
from shardwise.checkpoint.names import some_of
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import check_integer, check_number, explained
from shardwise.logger import warn
from shardwise.tensors.dtypes import Array, dtype_name
from shardwise.tensors.seeded import RandomTensor
from shardwise.tensors.sources import ListedTensor
from shardwise.tensors.views import ListedView

LISTING = "pytorch_model.bin/key_to_filename.json"


def list_tensors(source: ModelSource, listing: Mapping[str, Any]) -> dict[str, ListedTensor]:
    from shardwise.checkpoint.torch_file import list_lone_tensor

    tensors: dict[str, ListedTensor] = {}
    make_pool = functools.cache(RandomTensor.make_pool)
    for name, filename in listing.items():
        path = find_listed(source, LISTING, filename)
        with explained(f"{path} cannot be read"):
            is_random = filename.endswith(".empty_json")
            tensors[name] = _random(name, path, make_pool) if is_random else list_lone_tensor(path)
    if random := [name for name, each in tensors.items() if isinstance(each, ListedView)]:
        warn(f"{source.name} has only .empty_json files for {some_of(random)}, which stand for random values.")
    return tensors


def _random(name: str, path: Path, make_pool: Callable[[float, str, float], Array]) -> ListedView:
    stated = json.loads(path.read_bytes())
    shape = tuple(check_integer(f"Each size in {path}", size, 0) for size in stated["shape"])
    deviation = check_number(f"The init_std in {path}", stated.get("init_std", 1.0), 0)
    dtype = dtype_name(stated["torch_dtype"])
    return ListedView(RandomTensor(name, shape, make_pool(0, dtype, deviation)), path, dtype)
