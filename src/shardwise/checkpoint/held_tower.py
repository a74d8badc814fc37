"""A tower is read long after its model has loaded. By then its folder may be deleted, or replaced by a save."""

import contextlib
import io
import os
import pickle
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from shardwise.checkpoint.wrapped import TowerSource
from shardwise.tensors.file_stamps import stamp_of


class HeldTower:
    """Keeps its files open. Pickling finds their paths, however deeply a tensor's views nest them."""

    def __init__(self, tower: TowerSource, config: Callable[[], Any]) -> None:
        """The config of a model that was opened before is asked for late, since it imports transformers."""
        self._tower, self._config, self._descriptors = tower, config, dict[Path, int]()
        self.close = weakref.finalize(self, _close, self._descriptors.values())
        self._pickled = _dumps((tower.catalog, tower.adapters), self._hold)

    @property
    def source(self) -> TowerSource:
        """For any process of this host to read now."""
        catalog, adapters = _loads(self._pickled, cache(self._find))
        return replace(self._tower, config=self._config(), catalog=catalog, adapters=adapters)

    def _hold(self, path: Path) -> None:
        if path not in self._descriptors and path.is_file():
            with contextlib.suppress(OSError):  # whoever reads it will say why
                self._descriptors[path] = os.open(path, os.O_RDONLY)

    def _find(self, path: Path) -> Path:
        descriptor = self._descriptors.get(path)
        if descriptor is None or stamp_of(path) == stamp_of(descriptor):
            return path
        held = Path("/proc/self").resolve() / "fd" / str(descriptor)
        return held if held.exists() else path


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _dumps(value: object, on_path: Callable[[Path], None]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            if not isinstance(obj, Path):
                return None
            on_path(obj)
            return str(obj)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _loads(data: bytes, find: Callable[[Path], Path]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: str) -> Path:
            return find(Path(pid))

    return Unpickler(io.BytesIO(data)).load()
