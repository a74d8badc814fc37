"""The metadata and the table of tensors of a GGUF file, or of all the files that a model is split into."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.checkpoint.gguf.header import BigEndian, Stored, read_header
from shardwise.checkpoint.gguf.tensors import TensorInfo
from shardwise.checkpoint.gguf.variants import parts_of
from shardwise.checkpoint.partial_file import PartialFile
from shardwise.errors import ShardwiseError, explained, file_errors
from shardwise.tensors.file_stamps import stamp_of


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    entries: dict[str, TensorInfo]

    def refusal(self, what: str) -> ShardwiseError:
        return ShardwiseError(f"{self.path} has {what}, which is not supported. Use the original model.")


def read_gguf(name: str, fetch: Callable[[list[str]], list[Path | PartialFile]]) -> GgufFile:
    """`name` may be that of any of a split model's files. The first has the metadata."""
    first, *_ = files = list(map(_read_one, fetch(parts_of(name))))
    count = len(files)
    entries = {name: entry for file in files for name, entry in file.entries.items()}
    places = [(file.metadata.get("split.no", 0), file.metadata.get("split.count") or 1) for file in files]
    if places != [(number, count) for number in range(count)] or len(entries) < sum(len(f.entries) for f in files):
        with explained(f"The metadata of {first.path} is not valid"):
            stated = ", ".join(f"{number + 1} of {total}" for number, total in places)
        raise ShardwiseError(
            f"The files of {first.path} do not make one model: they are the parts {stated}. "
            "Get all the parts, and keep their names."
        )
    return GgufFile(first.path, first.metadata, entries)


def _read_one(file: Path | PartialFile) -> GgufFile:
    path, remote = (file, None) if isinstance(file, Path) else (file.record, file)
    name, stamp = remote.url if remote else path, stamp_of(path)
    try:
        metadata, tensors = read_header(remote.head, remote.size) if remote else _local_header(path)
    except BigEndian:
        raise ShardwiseError(f"{name} is big-endian, which is not supported. Use a little-endian file.") from None
    except ValueError as error:
        raise ShardwiseError(
            f"{name} is no GGUF file, or is damaged or cut short: {error}. Download or copy it again."
        ) from error
    return GgufFile(path, metadata, {key: TensorInfo(path, *each, remote, stamp) for key, each in tensors.items()})


def _local_header(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    with file_errors(f"{path} cannot be read"), path.open("rb") as file:
        return read_header(lambda size: os.pread(file.fileno(), size, 0), file.seek(0, os.SEEK_END))
