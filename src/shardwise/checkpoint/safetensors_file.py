"""Listing and writing safetensors files. The library gives no offsets, maps files, and writes only whole models."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from shardwise.checkpoint.partial_file import PartialFile
from shardwise.errors import ShardwiseError
from shardwise.tensors.dtypes import READABLE, Array
from shardwise.tensors.file_stamps import stamp_of
from shardwise.tensors.sources import dense_strides
from shardwise.tensors.stored import StoredTensor

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DTYPES |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

Types = dict[str, tuple[str, tuple[int, ...]]]  # name -> dtype, shape


@dataclass(frozen=True)
class Contents:
    """Tensors that are written together."""

    types: Types
    pieces: Iterable[tuple[str, Array]]  # a name, and that tensor's next items

    @property
    def size(self) -> int:
        return sum(_bytes_of(*each) for each in self.types.values())


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        return read_header(file, path)[1]


def list_partial(partial: PartialFile) -> dict[str, StoredTensor]:
    header_bytes = int.from_bytes(partial.head(8), "little")
    with partial.padded_head(8 + header_bytes * (header_bytes <= _MAX_HEADER_BYTES)) as path, path.open("rb") as file:
        return {name: replace(each, remote=partial) for name, each in read_header(file, partial.record)[1].items()}


def read_header(file: BinaryIO, path: Path) -> tuple[dict[str, str], dict[str, StoredTensor]]:
    """The metadata, and the tensors."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    data_start = 8 + header_bytes
    _check_size(path, size, data_start)
    header = json.loads(file.read(header_bytes))
    metadata = header.pop("__metadata__", None) or {}
    _check_size(path, size, data_start + max((entry["data_offsets"][1] for entry in header.values()), default=0))
    tensors, stamp = {}, stamp_of(path)
    for name, entry in header.items():
        dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        start, stop = entry["data_offsets"]
        read_as = READABLE.get("uint8" if dtype in ("F8_E4M3", "F8_E8M0") else dtype)
        if read_as is not None and (start < 0 or stop - start != math.prod(shape) * read_as.itemsize):
            raise ValueError(f"the bytes of {name} don't fit its shape {list(shape)}")
        tensors[name] = StoredTensor(path, data_start + start, dtype, shape, dense_strides(shape), stamp)
    return metadata, tensors


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ShardwiseError(
            f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Download or copy it again."
        )


def write_file(path: Path, contents: Sequence[Contents]) -> None:
    with path.open("wb") as file:
        write_to(file, contents, {})


def write_to(file: BinaryIO, contents: Sequence[Contents], metadata: Mapping[str, str]) -> None:
    types = {name: each for part in contents for name, each in part.types.items()}
    spelled = {ours: theirs for theirs, ours in _DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    positions, stop = {}, 0
    for name in sorted(types, key=lambda name: -READABLE[types[name][0]].itemsize):  # so that each is aligned
        dtype, shape = types[name]
        positions[name], stop = stop, stop + _bytes_of(dtype, shape)
        header[name] = {"dtype": spelled[dtype], "shape": shape, "data_offsets": [positions[name], stop]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data_start = file.write(len(text).to_bytes(8, "little") + text)
    for name, piece in (each for part in contents for each in part.pieces):
        file.seek(data_start + positions[name])
        positions[name] += file.write(piece.tobytes())
    if wrong := [name for name, position in positions.items() if position != header[name]["data_offsets"][1]]:
        raise ShardwiseError(f"{wrong[0]} gave more or fewer values than its shape holds, so nothing was saved.")


def _bytes_of(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * READABLE[dtype].itemsize
