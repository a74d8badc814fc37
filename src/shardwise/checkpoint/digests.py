"""SHA-256 digests of files, each computed once and kept for as long as the file is untouched."""

import contextlib
import hashlib
import io
import pickle
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from shardwise.checkpoint.result_cache import kept
from shardwise.checkpoint.scratch import Scratch
from shardwise.errors import explained
from shardwise.tensors.file_stamps import changed, stamp_of

_SETTLED_NS = 2 * 10**9  # file times are coarse, so a write this soon after another may not change them
_THREADS = 8
PARTS_FOLDER = "shardwise-parts"  # in a repository's folder of the hub's cache
_SETS = set, frozenset


class FileState(NamedTuple):
    """A file as it was at one moment."""

    path: Path
    stamp: tuple[int, ...]  # ends in the ctime, which no copying tool can set back
    is_settled: bool

    @staticmethod
    def of(path: Path) -> "FileState":
        now = time.time_ns()
        try:
            changed_at = path.stat().st_ctime_ns
        except OSError:
            return FileState(path, (), False)
        return FileState(path, (*stamp_of(path), changed_at), now - changed_at > _SETTLED_NS)

    @property
    def is_lasting(self) -> bool:
        """Whether a later process may meet this state, and any change to the file would show in it."""
        return (self.is_settled or bool(self._digest_on_hub())) and not Scratch.holds(self.path)

    def digest(self) -> str:
        """Raises if the file is no longer in this state, unless the digest was kept."""
        key = repr([str(self.path.resolve()), self.stamp]) if self.is_settled else None
        return str(self._digest_on_hub() or kept(key, self._hash))

    def _digest_on_hub(self) -> str | None:
        """The hub's cache links each large file to a blob that is named by its SHA-256."""
        if any(each.name == PARTS_FOLDER and each.parent.name.startswith("models--") for each in self.path.parents):
            return self.path.read_text().split()[0]  # the record of a partial file
        with contextlib.suppress(OSError):  # no link
            blob = self.path.readlink()
            is_as_fetched = self.path.stat().st_ctime_ns <= self.path.lstat().st_mtime_ns
            if is_as_fetched and blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
                return blob.name
        return None

    def _hash(self) -> str:
        with explained(f"{self.path} cannot be read"), self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if FileState.of(self.path).stamp != self.stamp:
            raise changed(self.path)
        return digest


def digests_of(files: Iterable[FileState]) -> list[str]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(FileState.digest, files))


def files_behind(tensors: object) -> list[Path]:
    """Those that tensor sources read, through whatever views."""
    return _pickled(tensors)[1]


def key_of(tensors: object) -> str | None:
    """The same only for the same views of untouched files. None if it is too soon to tell, or any is temporary."""
    pickled, paths = _pickled(tensors)
    states = list(map(FileState.of, paths))
    if not all(each.is_lasting for each in states):
        return None
    return hashlib.sha256(pickled + repr([each.stamp for each in states]).encode()).hexdigest()


@cache
def _cached_properties(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name, each in vars(base).items() if isinstance(each, cached_property)}


def _pickled(value: object) -> tuple[bytes, list[Path]]:
    """Bytes that depend only on the value, and the paths in it."""
    paths: set[Path] = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, each: object) -> Any:
            if isinstance(each, Path):
                paths.add(each)
            elif derived := _cached_properties(cast(Any, type(each))):
                return tuple, ([type(each), {name: own for name, own in vars(each).items() if name not in derived}],)
            return NotImplemented

        def persistent_id(self, each: object) -> Any:  # the only hook that sees sets, whose order varies by process
            return sorted(each, key=repr) if isinstance(each, _SETS) else None

    pickler = Pickler(buffer := io.BytesIO())
    pickler.fast = True  # or the bytes would also depend on which equal objects are one
    pickler.dump(value)
    return buffer.getvalue(), sorted(paths)
