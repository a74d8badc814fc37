"""The metadata and the table of tensors of a GGUF file, or of all the files that a model is split into."""

import contextlib
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGUFValueType
from gguf.gguf_reader import GGUFReader

from shardwise.checkpoint.gguf.tensors import TensorInfo
from shardwise.checkpoint.gguf.variants import parts_of
from shardwise.checkpoint.partial_file import PartialFile
from shardwise.errors import ShardwiseError, explained

_HEADER_SIZES = [1 << bits for bits in (16, 20, 22, 23, 24, 26, 28)]


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    entries: dict[str, TensorInfo]

    def refusal(self, what: str) -> ShardwiseError:
        return ShardwiseError(f"{self.path} has {what}, which is not supported. Use the original model.")


class _Reader(GGUFReader):
    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """The package makes an array for each item of a list, which takes many seconds for a vocabulary."""
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, position = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == GGUFValueType.STRING:
            texts = []
            for _ in range(count):
                start = position + 8
                position = start + struct.unpack_from("<Q", data, position)[0]
                texts.append(str(data[start:position], "utf-8", "replace"))
            values = np.array(texts, object)
        else:
            values = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, position)
            position += values.nbytes
        return position - orig_offs, [values], [0], [GGUFValueType.ARRAY, GGUFValueType.UINT8]


def read_gguf(name: str, fetch: Callable[[list[str]], list[Path | PartialFile]]) -> GgufFile:
    """`name` may be that of any of a split model's files. The first has the metadata."""
    found = fetch(parts_of(name))
    first, *_ = files = [_read_one(each) if isinstance(each, Path) else _read_partial(each) for each in found]
    count = len(files)
    entries = {name: entry for file in files for name, entry in file.entries.items()}
    places = [(file.metadata.get("split.no", 0), file.metadata.get("split.count") or 1) for file in files]
    if places != [(number, count) for number in range(count)] or len(entries) < sum(len(f.entries) for f in files):
        stated = ", ".join(f"{number + 1} of {total}" for number, total in places)
        raise ShardwiseError(
            f"The files of {first.path} do not make one model: they are the parts {stated}. "
            "Get all the parts, and keep their names."
        )
    return GgufFile(first.path, first.metadata, entries)


def _read_partial(partial: PartialFile) -> GgufFile:
    """A header does not state its size, so more is fetched until it ends within what is there."""
    for size in _HEADER_SIZES:
        with partial.padded_head(size) as path, contextlib.suppress(ShardwiseError):
            file = _read_one(path)
            if min((each.offset for each in file.entries.values()), default=partial.size) <= size:
                entries = {name: replace(e, path=partial.record, remote=partial) for name, e in file.entries.items()}
                return GgufFile(partial.record, file.metadata, entries)
    raise ShardwiseError(f"{partial.url} is no little-endian GGUF file, or is damaged.")


def _read_one(path: Path) -> GgufFile:
    with explained(f"{path} is no GGUF file, or is damaged or cut short. Download or copy it again. The reader says"):
        reader = _Reader(path)
        if reader.byte_order != "I":
            raise ShardwiseError(f"{path} is big-endian, which is not supported. Use a little-endian file.")
        position = int(reader.data_offset)
        for each in reader.tensors:  # as llama.cpp checks; a damaged type, shape or offset shows here
            if each.data_offset != position:
                raise ValueError(f"{each.name} does not start where the tensor before it ends")
            position += each.n_bytes + -each.n_bytes % int(reader.alignment)
        entries = {
            each.name: TensorInfo(path, each.data_offset, each.tensor_type.name, tuple(each.shape.tolist()[::-1]))
            for each in reader.tensors
            if each.n_bytes
        }
        return GgufFile(path, {key: field.contents() for key, field in reader.fields.items()}, entries)
