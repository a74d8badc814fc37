"""Tensors that the caller computes, in temporary files from which the ranks read their slices."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from shardwise.errors import explained
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import dense_strides
from shardwise.tensors.stored import StoredTensor

_PREFIX = "shardwise-"


class Scratch:
    """Its folder is deleted once this process holds none of its tensors."""

    def __init__(self) -> None:
        self._folder: TemporaryDirectory[str] | None = None
        self._count = 0

    @staticmethod
    def holds(path: Path) -> bool:
        return path.name.isdigit() and path.parent.name.startswith(_PREFIX)

    def store(self, values: Array, dtype: str) -> StoredTensor:
        with explained(f"Merged weights cannot be written to {gettempdir()}. Set TMPDIR to a folder with more room"):
            self._folder = self._folder or TemporaryDirectory(prefix=_PREFIX)
            self._count += 1
            convert(values, dtype).tofile(path := Path(self._folder.name, str(self._count)))
        return _ScratchTensor(path, 0, dtype, values.shape, dense_strides(values.shape), owner=self)


@dataclass(frozen=True)
class _ScratchTensor(StoredTensor):
    owner: Scratch | None = field(default=None, compare=False)

    def __reduce__(self) -> Any:
        return StoredTensor, (self.path, self.offset, self.dtype, self.shape, self.strides, self.stamp)
