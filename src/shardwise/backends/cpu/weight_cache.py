"""Keeping a rank's packed weights in the disk cache: all that the arena handed out, in order."""

import os
import threading
import time
from functools import partial
from typing import BinaryIO

from shardwise import native
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.checkpoint.code_version import code_version
from shardwise.checkpoint.digests import key_of
from shardwise.checkpoint.disk_cache import Entry, size_limit, write_entry
from shardwise.distributed.shared_state import SharedState
from shardwise.errors import ShardwiseError
from shardwise.tensors.dtypes import Array
from shardwise.tensors.piece_readers import PieceReader

_READ_BYTES = 4 << 20
_BUSY_SHARE = 0.2  # of a core: if the other threads use more, the rank is running steps
_PAUSE_SECONDS = 0.1  # between writes, while it is


def weights_key(identity: object, rank: int) -> str | None:
    """None if these weights are not to be cached."""
    version = code_version("numpy", "gguf") if identity is not None and size_limit() else None
    return version and key_of((identity, rank, version, native.instruction_set()))


class _FilledArena(Arena):
    is_filled = True

    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self._path, self._file, self._sizes, self._count = entry.path, entry.file, entry.sizes, 0

    def _next(self, size: int) -> int:
        """The place in the entry of the array that is asked for."""
        if self._sizes[self._count : self._count + 1] != [size]:
            raise ShardwiseError(f"The cached weights in {self._path} do not fit the model. Delete that file.")
        self._count += 1
        return self._count - 1


class MappedArena(_FilledArena):
    """Its memory is the page cache's, and so is shared between runs."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        self._arrays = entry.mapped()

    def take(self, size: int) -> Array:
        return self._arrays[self._next(size)]


class CopiedArena(_FilledArena):
    """Reads the entry into the rank's own memory."""

    def __init__(self, entry: Entry, own: Arena, read: PieceReader) -> None:
        super().__init__(entry)
        self._own, self._read, self._offsets = own, read, entry.offsets

    def take(self, size: int) -> Array:
        offset, array = self._offsets[self._next(size)], self._own.take(size)
        read = partial(os.preadv, self._file.fileno())
        starts = range(0, size, _READ_BYTES)
        if sum(self._read(partial(read, [array[at : at + _READ_BYTES]], offset + at) for at in starts)) != size:
            raise ShardwiseError(f"{self._path} was cut while it was being read. Try again.")
        return array

    def release_rest(self) -> None:
        self._own.release_rest()


class WeightSaver:
    """Writes in the background, and slowly while the rank runs steps. The caller lets it finish before closing."""

    def __init__(self, state: SharedState, rank: int) -> None:
        self._saving, self._closing = state.saving[rank : rank + 1], state.closing[rank : rank + 1]
        self._file: BinaryIO | None = None  # stays open, or the model's other ranks could evict the entry
        self._last_look = 0.0, 0.0

    def start(self, key: str, arrays: list[Array]) -> None:
        self._saving[0] = 1
        threading.Thread(target=self._save, args=(key, arrays), daemon=True).start()

    def _save(self, key: str, arrays: list[Array]) -> None:
        try:
            time.sleep(_PAUSE_SECONDS)  # for the first request to arrive
            self._file = write_entry(key, arrays, self._give_way)
        finally:
            self._saving[0] = 0

    def _give_way(self) -> None:
        self._saving += 1
        now, others = time.monotonic(), time.process_time() - time.thread_time()
        (then, others_then), self._last_look = self._last_look, (now, others)
        if others - others_then > _BUSY_SHARE * (now - then) and not self._closing[0]:
            time.sleep(_PAUSE_SECONDS)
