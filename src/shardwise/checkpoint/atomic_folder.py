"""Replacing a saved folder in one step, so that a kill or a full disk leaves the former one whole."""

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from shardwise.checkpoint.manifest import MANIFEST, digest_of, files_in, listed_files
from shardwise.checkpoint.source import ADAPTER_CONFIG, ModelSource
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.tensors.file_stamps import Stamp, stamp_of

_RENAME_EXCHANGE, _AT_FDCWD = 2, -100


def check_destination(folder: object) -> Path:
    """The folder's real path, if a save may go there."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InvalidArgument(f"A model is saved to a folder, not to {folder!r}.")
    path = Path(os.path.realpath(Path(folder).expanduser()))
    with _reported(path):
        if not path.exists():
            return path
        if not path.is_dir():
            raise InvalidArgument(f"{path} is a file. Give a folder to save to.")
        if path.is_mount() or path.samefile("."):
            what = "a mount point" if path.is_mount() else "the working directory"
            raise InvalidArgument(f"{path} is {what}, and a save replaces its whole folder. Give a folder inside it.")
        ours = listed_files(ModelSource(str(path)))
        found = set(files_in(path)) - {MANIFEST} if ours else {each.name for each in path.iterdir()}
        if others := found - ours.keys():
            fault = f"{min(others)}, which shardwise did not save"
        elif edited := next((name for name in sorted(found) if digest_of(path / name) != ours[name]), None):
            fault = f"{edited}, which has changed since shardwise saved it"
        else:
            return path
    raise InvalidArgument(
        f"{path} holds {fault}, so it is not overwritten. Give a new or empty folder, or move that away."
    )


def _kind(folder: Path) -> str:
    if (folder / "training.json").exists() and (folder / "state.pickle").exists():
        return "a training checkpoint"
    return "an adapter" if (folder / ADAPTER_CONFIG).exists() else "a model"


def _stamps(folder: Path) -> dict[str, Stamp]:
    return {name: stamp_of(folder / name) for name in files_in(folder)}


@contextlib.contextmanager
def replacing(folder: object) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if the block ends well."""
    target = check_destination(folder)
    with _reported(target), _staging_folder(target) as staging:
        before, new = _stamps(target), staging / "new"
        new.mkdir()
        if target.exists():
            shutil.copymode(target, new)
        yield new
        if before and _kind(target) != _kind(new):
            raise InvalidArgument(
                f"{target} holds {_kind(target)}, which saving {_kind(new)} there would delete. Give another folder."
            )
        for path in [*new.rglob("*"), new]:
            _flush(path)
        if _stamps(target) != before:  # a save is long enough for someone to add a file
            check_destination(target)
        if not target.exists():
            new.rename(target)
        elif not _exchange(new, target):
            target.rename(staging / "former")
            new.rename(target)
        _flush(target.parent)


def try_lock(file: IO[Any] | int) -> bool:
    """False if another process has it. On a file system without locks, nobody does."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def clear_up_after_kill(target: Path) -> None:
    """Removes a save that did not end, and puts the former one back if that had been moved aside."""
    with _reported(target), _staging_folder(target):
        pass


@contextlib.contextmanager
def _reported(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardwiseError(f"Saving to {target} failed: {error}. Make room, or give another folder.") from error


@contextlib.contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """A locked folder beside the target. Its name is fixed, so that the next save clears up after a killed one."""
    staging = target.with_name(f".{target.name}.saving")
    staging.mkdir(parents=True, exist_ok=True)
    lock_path = staging / "lock"
    with lock_path.open("w") as lock:
        # The save before may have removed the file between our opening and our locking it.
        if not try_lock(lock) or stamp_of(lock.fileno())[:1] != stamp_of(lock_path)[:1]:
            raise ShardwiseError(f"Another save to {target} is under way. Wait for it, or give another folder.")
        _clear(staging, target)
        try:
            yield staging
        finally:
            _clear(staging, target)
            lock_path.unlink()
            with contextlib.suppress(OSError):  # the next save has moved in
                staging.rmdir()


def _clear(staging: Path, target: Path) -> None:
    if (staging / "former").exists() and not any(target.glob("*")):  # a save ended between its two renames
        (staging / "former").rename(target)
    for name in ("new", "former"):
        shutil.rmtree(staging / name, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """False where the system or the file system cannot, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
