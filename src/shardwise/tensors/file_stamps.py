"""Noticing that a file was replaced or rewritten between two looks at it."""

import os
from pathlib import Path

from shardwise.errors import ShardwiseError

Stamp = tuple[int, ...]


def stamp_of(file: Path | int) -> Stamp:
    """Of a path or a descriptor. Empty if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def changed(path: Path | str) -> ShardwiseError:
    return ShardwiseError(f"{path} changed while it was being read. Try again once nothing writes to it.")
