"""The Linux-only calls, each with a plain POSIX twin. SHARDWISE_POSIX=1 selects the twins on Linux too."""

import contextlib
import ctypes
import gc
import mmap
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

_MADV_POPULATE_READ = 22
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_M_ARENA_MAX = -8


def use_linux_calls() -> bool:
    return sys.platform == "linux" and os.environ.get("SHARDWISE_POSIX") != "1"


def cache_folder(name: str) -> Path:
    if own := os.environ.get("SHARDWISE_CACHE_DIR"):
        return Path(own, name).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwise", name)


def create_shared_file(size: int) -> int:
    """A descriptor of `size` zero bytes with no name in any file system, so that nothing can leak."""
    with os.fdopen(os.memfd_create("shardwise"), "r+b") if use_linux_calls() else tempfile.TemporaryFile() as file:
        file.write(bytes(size))  # claims the space now: a full device fails here, not later with SIGBUS
        file.flush()
        return os.dup(file.fileno())


def private_memory(size: int, huge_pages: bool) -> mmap.mmap:
    """Zeroed memory that costs nothing until it is touched, and then comes from the toucher's NUMA node."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if use_linux_calls():
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return memory


def return_freed_memory() -> None:
    """From now on, glibc maps each large allocation apart. Its heap would keep holes between lasting tensors."""
    if use_linux_calls() and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def share_heaps() -> None:
    """Before threads start. glibc would give each a heap of its own, whose holes no other thread could fill."""
    if use_linux_calls() and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Gives back the holes in glibc's heaps."""
    if use_linux_calls() and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def map_file(descriptor: int) -> mmap.mmap:
    """All of it, read in now. Its pages are shared until they are written to, and no write reaches the file."""
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_READ) if use_linux_calls() else ():
        with contextlib.suppress(OSError):  # a kernel without huge pages, or before 5.14
            memory.madvise(advice)
    return memory


def has_several_nodes() -> bool:
    """Of NUMA."""
    return len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) > 1


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if use_linux_calls() else list(range(os.cpu_count() or 1))


def pin_to(cpus: Collection[int]) -> None:
    """Confines this thread, and those that it starts from now on."""
    if use_linux_calls():
        os.sched_setaffinity(0, cpus)


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Imports make many lasting objects. Scanning those of torch and transformers takes about a second."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
