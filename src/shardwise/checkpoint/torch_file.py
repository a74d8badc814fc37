"""The table of contents of a file that torch.save wrote, in its zip format or the older flat one.

The pickle goes through the unpickler behind `torch.load(weights_only=True)`, which runs no code from
the file. Storages are made on the meta device, so no weights are read here.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch._weights_only_unpickler import Unpickler

from shardwise.errors import ShardwiseError
from shardwise.tensors.dtypes import dtype_name
from shardwise.tensors.stored import StoredTensor

_ZIP_SIGNATURE = b"PK\x03\x04"


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.storages: dict[str, Any] = {}

    def unpickle(self, file: IO[bytes]) -> Any:
        unpickler: Any = Unpickler(file, encoding="utf-8")
        unpickler.persistent_load = self._storage
        try:
            return unpickler.load()
        except pickle.UnpicklingError as error:
            raise ShardwiseError(
                f"{self.path} is damaged or holds more than tensors, and is not loaded because that could "
                f"run code ({str(error).split('. ')[0]}). Save the model's state_dict() alone."
            ) from error

    def _storage(self, saved: tuple[Any, ...]) -> Any:
        _, kind, key, _, count, *view = saved
        if any(view):
            raise ValueError("it holds storage views; load it with torch and save it again")
        if key not in self.storages:
            data = torch.UntypedStorage(count * kind.dtype.itemsize, device="meta")
            self.storages[key] = torch.storage.TypedStorage(wrap_storage=data, dtype=kind.dtype, _internal=True)
        return self.storages[key]

    def read_zip(self, file: IO[bytes]) -> tuple[Any, dict[str, int]]:
        with zipfile.ZipFile(file) as archive:
            records = {record.filename.split("/", 1)[-1]: record for record in archive.infolist()}
            contents = self.unpickle(io.BytesIO(archive.read(records["data.pkl"])))
        offsets = {}
        for key in self.storages:
            record = records[f"data/{key}"]
            if record.compress_type != zipfile.ZIP_STORED or record.file_size < self._bytes(key):
                raise ValueError("its tensors are compressed or incomplete; load it with torch and save it again")
            file.seek(record.header_offset + 26)  # a local header ends with the lengths of two fields
            offsets[key] = record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return contents, offsets

    def read_flat(self, file: IO[bytes]) -> tuple[Any, dict[str, int]]:
        if self.unpickle(file) != torch.serialization.MAGIC_NUMBER:
            raise ValueError("torch.save did not write it")
        _protocol, _system, contents, keys = (self.unpickle(file) for _ in range(4))
        offsets, position = {}, file.tell()
        for key in keys:  # each storage is its length, then its items
            offsets[key] = position + 8
            position += 8 + self._bytes(key)
        if position > self.path.stat().st_size:
            raise EOFError
        return contents, offsets

    def _bytes(self, key: str) -> int:
        return int(self.storages[key]._untyped_storage.nbytes())


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    return _list(path, lambda contents: contents)


def list_lone_tensor(path: Path) -> StoredTensor:
    """For a file that holds a tensor in place of a dict."""
    return _list(path, lambda contents: {path.name: contents})[path.name]


def _list(path: Path, by_name: Callable[[Any], Any]) -> dict[str, StoredTensor]:
    reader = _Reader(path)
    with path.open("rb") as file:
        is_zip = file.read(4) == _ZIP_SIGNATURE
        file.seek(0)
        try:
            contents, offsets = reader.read_zip(file) if is_zip else reader.read_flat(file)
        except (zipfile.BadZipFile, EOFError) as error:
            raise ShardwiseError(f"{path} is cut short or damaged. Download or copy it again.") from error
    starts = {id(reader.storages[key]._untyped_storage): offset for key, offset in offsets.items()}
    tensors = {}
    for name, tensor in by_name(contents).items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"its entry {name!r} is not a tensor; save the model's state_dict() alone")
        offset = starts[id(tensor.untyped_storage())] + int(tensor.storage_offset()) * tensor.itemsize
        tensors[name] = StoredTensor(path, offset, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())
    return tensors
