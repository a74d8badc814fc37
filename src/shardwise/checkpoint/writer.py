"""Writing a model's folder, a piece of a tensor at a time. docs/reference/formats.md describes the format."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from shardwise.checkpoint.atomic_folder import replacing
from shardwise.checkpoint.manifest import write_manifest
from shardwise.checkpoint.safetensors_file import Contents, write_file
from shardwise.errors import InvalidArgument
from shardwise.quantization.methods import saved
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.dtypes import READABLE, STORAGE, Array, convert
from shardwise.tensors.sources import TensorSource, whole

_SHARD_BYTES = 5_000_000_000
_PIECE_ITEMS = 1 << 20
# These describe the files that the model came from.
_STALE_SETTINGS = ("quantization_config", "compression_config", "transformers_weights", "configuration_files")


def save_folder(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, TensorSource],
    dtypes: Mapping[str, str],
    write_files: Callable[[Path], object],
    single_file: str | None = None,
) -> None:
    """`dtypes` has one for each tensor that is not quantized. `write_files` adds config.json, and any others."""
    tensors = saved.unstacked(tensors)
    with replacing(folder) as new:
        write_files(new)
        _settle_config(new / "config.json", any(isinstance(each, QuantizedTensor) for each in tensors.values()))
        shards = _deal_into_shards(
            Contents(*saved.stored_parts(name, each))
            if isinstance(each, QuantizedTensor)
            else _dense(name, each, dtypes[name])
            for name, each in tensors.items()
        )
        if single_file or len(shards) == 1:
            write_file(new / (single_file or "model.safetensors"), [each for shard in shards for each in shard])
        else:
            _write_with_index(new, shards)
        write_manifest(new)


def _settle_config(path: Path, is_quantized: bool) -> None:
    if not is_quantized and not path.exists():  # a plain torch module has none
        return
    settings = json.loads(path.read_bytes())
    for part, name in itertools.product([settings, settings.get("text_config") or {}], _STALE_SETTINGS):
        part.pop(name, None)
    if is_quantized:
        settings["quantization_config"] = {"quant_method": saved.METHOD}
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _dense(name: str, source: TensorSource, dtype: str) -> Contents:
    def pieces() -> Iterator[tuple[str, Array]]:
        for piece in _pieces(source):
            try:
                with np.errstate(over="raise"):
                    values = convert(piece, dtype) if dtype in STORAGE else piece.astype(READABLE[dtype])
            except FloatingPointError:
                raise InvalidArgument(
                    f"{name} has values that are too large for {dtype}. Choose another dtype."
                ) from None
            yield name, values

    return Contents({name: (dtype, source.shape)}, pieces())


def _pieces(source: TensorSource) -> Iterator[Array]:
    """In the order of the items. One row of a stack of experts is a whole matrix, so that is cut further."""
    shape = source.shape
    if math.prod(shape) <= _PIECE_ITEMS:
        yield source.read(whole(shape))
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _PIECE_ITEMS)
    step = _PIECE_ITEMS // math.prod(shape[axis + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        runs = [*(range(index, index + 1) for index in outer), range(shape[axis])[start : start + step]]
        yield source.read([*((run,) for run in runs), *whole(shape[axis + 1 :])])


def _deal_into_shards(contents: Iterator[Contents]) -> list[list[Contents]]:
    shards: list[list[Contents]] = [[]]
    filled = 0
    for each in contents:
        if filled and filled + each.size > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(each)
        filled += each.size
    return shards


def _write_with_index(folder: Path, shards: list[list[Contents]]) -> None:
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / filename, shard)
        files |= {name: filename for each in shard for name in each.types}
    index = {"metadata": {"total_size": sum(each.size for shard in shards for each in shard)}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
