"""What the check has found, kept on disk. The caller reads it too, so this imports no torch."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from shardwise.checkpoint.code_version import code_version
from shardwise.system import cache_folder

_DOUBT_SECONDS = 3600  # an error or a hang may have come from a busy machine or a full disk
_MOST_KEPT = 256
_UNUSABLE = OSError, RuntimeError  # a home that is read-only, full or unknown


class Verdict(NamedTuple):
    subject: str  # what was checked, in words
    cause: str = ""  # of its failure
    in_graph: bool = False  # whether only CUDA graphs failed
    is_certain: bool = True

    @property
    def explanation(self) -> str:
        """Of a failure."""
        if self.in_graph:
            return f"CUDA graphs failed their check, so {self.subject} runs without them, which is slower."
        return f"The GPU kernels failed their check, so {self.subject} runs on PyTorch's operations, which are slower."


class Verdicts:
    """For some cards with their drivers, and for today's versions of PyTorch, Triton and our own code."""

    def __init__(self, cards: Sequence[str]) -> None:
        self._cards = sorted(set(cards))

    def read(self, key: object) -> Verdict | None:
        path = self.path_of(key)
        return self._read(path) if path else None

    def write(self, key: object, verdict: Verdict) -> Path | None:
        """Returns its file, unless it cannot be kept."""
        if path := self.path_of(key):
            with contextlib.suppress(*_UNUSABLE):
                path.parent.mkdir(parents=True, exist_ok=True)
                with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                    json.dump({"cards": self._cards, "software": _software(), **verdict._asdict()}, file, indent=1)
                Path(file.name).replace(path)
                for stale in _oldest_first(path.parent.iterdir())[:-_MOST_KEPT]:
                    stale.unlink()
                return path
        return None

    def listed(self) -> list[tuple[Path, Verdict]]:
        """All that hold for any of the cards."""
        with contextlib.suppress(*_UNUSABLE):
            return [(path, own) for path in _oldest_first(_folder().glob("*.json")) if (own := self._read(path))]
        return []

    def path_of(self, key: object) -> Path | None:
        if self._cards and _software():
            with contextlib.suppress(*_UNUSABLE):
                name = hashlib.sha256(ascii([self._cards, _software(), key]).encode()).hexdigest()
                return _folder() / f"{name}.json"
        return None

    def _read(self, path: Path) -> Verdict | None:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # missing or damaged
            stored = json.loads(path.read_text())
            verdict = Verdict(*(stored[name] for name in Verdict._fields))
            is_current = verdict.is_certain or abs(time.time() - path.stat().st_mtime) < _DOUBT_SECONDS
            if is_current and stored["software"] == _software() and set(stored["cards"]) & set(self._cards):
                return verdict
        return None


@cache
def _software() -> str | None:
    return code_version("torch", "triton")


def _folder() -> Path:
    return cache_folder("gpu_checks")


def _oldest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime)
