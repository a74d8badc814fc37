"""A cache of bounded size on disk, for what makes a model's next start quick. An entry is a list of byte arrays.

Its file holds the arrays, an index, and the index's length. It gets its name only once it is whole, and never changes.
The index has a checksum of the arrays, which every opening compares, since disks and copies can damage a file.
A process holds a lock on each file that it reads or writes, and such a file is not evicted.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from shardwise import system
from shardwise.errors import InvalidArgument, check_number, explained
from shardwise.tensors.dtypes import Array
from shardwise.tensors.piece_readers import PieceReader, read_in_turn

_SIZE_VARIABLE, _DEFAULT_GIGABYTES = "SHARDWISE_CACHE_GB", 50
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_WRITE_BYTES = 8 << 20  # whole huge pages, so that the page cache may hold the file in those
_SYNC_BYTES = 64 << 20
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.part)?")  # the user may keep models of their own in the same folder
_UNUSABLE = OSError, RuntimeError  # a disk that is read-only or full, or an unknown home


def size_limit() -> int:
    """In bytes. 0 turns the cache off."""
    with explained(f"{_SIZE_VARIABLE} must be a number of gigabytes", InvalidArgument):
        gigabytes = float(os.environ.get(_SIZE_VARIABLE) or _DEFAULT_GIGABYTES)
    return int(check_number(_SIZE_VARIABLE, gigabytes, 0) * 1e9)


@dataclass(frozen=True)
class Entry:
    path: Path
    file: BinaryIO
    sizes: list[int]
    memory: Array  # its pages are shared with other processes, and the file stays locked while any view of it lives

    @property
    def offsets(self) -> list[int]:
        return _offsets(self.sizes)[:-1]

    def mapped(self) -> list[Array]:
        return [self.memory[start : start + size] for start, size in zip(self.offsets, self.sizes, strict=True)]


def open_entry(key: str, read: PieceReader = read_in_turn) -> Entry | None:
    """None if it is missing, cut or changed. The caller closes its file."""
    with contextlib.suppress(*_UNUSABLE, ValueError, TypeError), contextlib.ExitStack() as on_failure:
        path = _private_folder() / key
        file = on_failure.enter_context(path.open("rb"))
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        status = os.fstat(file.fileno())
        end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
        length = min(int.from_bytes(file.read(), "little"), end, _WRITE_BYTES)
        start = file.seek(end - length)
        own_key, written_at, sizes, checksum = json.loads(file.read(length))
        if (own_key, written_at, _offsets(sizes)[-1], status.st_uid) != (key, status.st_mtime, start, os.geteuid()):
            return None
        memory = np.frombuffer(system.map_file(file.fileno()), np.uint8)[:start]
        chunks = (memory[at : at + _WRITE_BYTES].data for at in range(0, start + 1, _WRITE_BYTES))
        if checksum == _checksum(sizes, read(partial(_digest, each) for each in chunks)):
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(file.fileno(), ns=(time.time_ns(), status.st_mtime_ns))
            on_failure.pop_all()
            return Entry(path, file, sizes, memory)
    return None


def write_entry(key: str, arrays: Sequence[Array], on_progress: Callable[[], None] = lambda: None) -> BinaryIO | None:
    """Of uint8 arrays, under a SHA-256 in hex.

    Returns the file, which is safe from eviction while it is open, or None if it cannot be kept.
    """
    sizes, written_at = list(map(len, arrays)), int(time.time()) - 2  # even, for coarse clocks; any write is later
    written_at -= written_at % 2
    index, digests = partial(_index, key, written_at, sizes), list[bytes]()
    with contextlib.suppress(*_UNUSABLE), contextlib.ExitStack() as on_failure:
        part = _private_folder() / f"{key}.part"
        with _locked(part.with_name("lock")):
            if not _make_room(part.parent, size := _offsets(sizes)[-1] + len(index(digests))):
                return None
            file = on_failure.enter_context(_open_private(part, os.O_EXCL))  # or another process is writing it
            on_failure.callback(part.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_SH)
            file.truncate(size)  # so that other writers count all of it
        for count, chunk in enumerate(_chunks(arrays), 1):
            file.write(chunk)
            digests.append(_digest(chunk))
            if count % (_SYNC_BYTES // _WRITE_BYTES) == 0:  # unwritten pages could not be reclaimed
                os.fsync(file.fileno())
            on_progress()
        file.write(index(digests))
        file.flush()
        os.utime(file.fileno(), (time.time(), written_at))
        os.fsync(file.fileno())  # or after a crash, the name could lead to holes
        part.replace(part.with_name(key))
        on_failure.pop_all()
        return file
    return None


def _index(key: str, written_at: int, sizes: list[int], digests: Iterable[bytes]) -> bytes:
    """Its length does not depend on the digests."""
    index = json.dumps([key, written_at, sizes, _checksum(sizes, digests)]).encode()
    return index + len(index).to_bytes(_LENGTH_BYTES, "little")


def _digest(chunk: memoryview) -> bytes:
    (state := xxh3_64()).update(chunk)  # this call releases the GIL
    return state.digest()


def _checksum(sizes: list[int], digests: Iterable[bytes]) -> str:
    """From a digest of each chunk, so that threads can share the work."""
    return xxh3_64_hexdigest(repr(sizes).encode() + b"".join(digests))


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Of each array, and of the index."""
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _chunks(arrays: Sequence[Array]) -> Iterator[memoryview]:
    """The arrays with their padding, in writes of one size."""
    buffer, filled, padding = np.empty(_WRITE_BYTES, np.uint8), 0, np.zeros(_ALIGNMENT, np.uint8)
    for rest in (each for array in arrays for each in (array, padding[: -len(array) % _ALIGNMENT])):
        while count := min(len(rest), _WRITE_BYTES - filled):
            buffer[filled : filled + count], rest = rest[:count], rest[count:]
            if not (filled := (filled + count) % _WRITE_BYTES):
                yield buffer.data
    yield buffer[:filled].data


def _private_folder() -> Path:
    """Entries hold a user's weights and are unpickled, so nobody else may read or write them."""
    folder = system.cache_folder("models")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(folder)
    return folder


def _open_private(path: Path, flags: int = 0) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600), "r+b")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with _open_private(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _make_room(folder: Path, size: int) -> bool:
    """Deletes what killed writers left, and then the least recently used entries, if that makes enough room."""
    unused, total, on_disk = [], size, 0
    for path in (each for each in folder.iterdir() if _OWN_NAME.fullmatch(each.name)):
        with contextlib.suppress(FileNotFoundError):  # a writer has just renamed it
            status, is_unused = path.stat(), _is_unused(path)
            if is_unused and path.suffix == ".part":
                path.unlink()
                continue
            total, on_disk = total + status.st_size, on_disk + status.st_blocks * 512
            if is_unused:
                unused.append((status.st_atime_ns, status.st_size, path))
    excess = total - min(size_limit(), (shutil.disk_usage(folder).free + on_disk) // 2)
    if excess > sum(own for _, own, _ in unused):
        return False
    for _, own, path in sorted(unused):
        if excess > 0:
            path.unlink(missing_ok=True)  # a process that has just opened it keeps its contents
            excess -= own
    return True


def _is_unused(path: Path) -> bool:
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
