"""The table of contents of a safetensors file. The library's own reader gives no offsets, and maps the file."""

import json
import math
from pathlib import Path

from shardwise.checkpoint.dtypes import READABLE
from shardwise.checkpoint.tensors import StoredTensor, dense_strides
from shardwise.errors import ShardwiseError

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DTYPES |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file")
        data_start = 8 + header_bytes
        _check_size(path, size, data_start)
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    _check_size(path, size, data_start + max((entry["data_offsets"][1] for entry in header.values()), default=0))
    tensors = {}
    for name, entry in header.items():
        dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        start, stop = entry["data_offsets"]
        if dtype in READABLE and (start < 0 or stop - start != math.prod(shape) * READABLE[dtype].itemsize):
            raise ValueError(f"the bytes of {name} don't fit its shape {list(shape)}")
        tensors[name] = StoredTensor(path, data_start + start, dtype, shape, dense_strides(shape))
    return tensors


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ShardwiseError(
            f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Download or copy it again."
        )
