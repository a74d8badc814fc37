"""Small results that are slow to compute, such as digests and plans, kept on disk as JSON."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from shardwise.system import cache_folder

_MOST_KEPT = 4096


def kept(key: str | None, compute: Callable[[], Any]) -> Any:
    """What `compute` gave for this key, in any process. It must give JSON. A damaged entry is computed again."""
    if key is None:
        return compute()
    name = hashlib.sha256(os.fsencode(key)).hexdigest()
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        checksum, _, text = (cache_folder("digests") / name).read_text().partition("\n")
        if checksum == _checksum(name, text):
            return json.loads(text)
    value = compute()
    with contextlib.suppress(OSError, RuntimeError):  # a home that is read-only, full or unknown
        (folder := cache_folder("digests")).mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=folder, delete=False) as file:
            text = json.dumps(value)
            file.write(f"{_checksum(name, text)}\n{text}")
        Path(file.name).replace(folder / name)
        for stale in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True)[_MOST_KEPT:]:
            stale.unlink()
    return value


def _checksum(name: str, text: str) -> str:
    return hashlib.sha256((name + text).encode()).hexdigest()
