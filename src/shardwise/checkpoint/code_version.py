"""Telling whether what an earlier process cached came from the code that runs now."""

import hashlib
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import shardwise
from shardwise import native

_CLOCK_TICK_NS = 10**7  # by which a file's time may lag


def code_version(*libraries: str) -> str | None:
    """Changes with any of our sources, and when the native module or one of `libraries` is installed anew.

    None if one has changed since this process began, as in an editable install, so that either version may be running.
    """
    specs = map(find_spec, ["shardwise._native", *libraries])
    files = [
        *sorted(_sources(Path(shardwise.__file__).parent)),
        *(each.origin for each in specs if each and each.origin),
    ]
    try:
        stamps = [(file, (status := os.stat(file)).st_size, status.st_ctime_ns) for file in files]  # noqa: PTH116
    except OSError:  # such as a package in a zip file
        return None
    if max(changed_at for *_, changed_at in stamps) > shardwise._IMPORTED_NS - _CLOCK_TICK_NS:
        return None
    return hashlib.sha256(ascii([stamps, native.sources_digest(), sys.version]).encode()).hexdigest()


def _sources(root: Path) -> Iterator[str]:
    """Without pathlib, which would take several times as long."""
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        yield from (f"{folder}/{name}" for name in names if name.endswith(".py"))
