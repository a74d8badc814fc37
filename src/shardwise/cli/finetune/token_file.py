"""The encoded data on disk, so that memory grows by only a few bytes for each line."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwise.cli.finetune.encoder import TrainingSequence

Packed = NDArray[np.int32]  # a sequence's ids, with the bits of those flipped that are not trained


@dataclass(frozen=True)
class TokenFile:
    """Each sequence is its length and its packed ids. After them all comes each line's offset, and the last's end."""

    path: Path
    lines: int
    digest: str

    @staticmethod
    def write(path: Path, lines: Iterable[Sequence[TrainingSequence]]) -> "TokenFile":
        offsets, digest = array("q", [0]), hashlib.sha256()
        with path.open("wb") as file:
            for sequences in lines:
                for ids, trained in sequences:
                    packed = np.array([len(ids), *np.where(trained, ids, np.invert(ids))], np.int32).tobytes()
                    file.write(packed)
                    digest.update(packed)
                offsets.append(file.tell())
            offsets.tofile(file)
        digest.update(offsets)
        return TokenFile(path, len(offsets) - 1, digest.hexdigest())

    def read(self, lines: Iterable[int]) -> Iterator[Packed]:
        """The sequences of these lines."""
        table = self.path.stat().st_size - 8 * (self.lines + 1)
        for line in lines:
            start, end = np.fromfile(self.path, np.int64, 2, offset=table + 8 * line).tolist()
            rest = np.fromfile(self.path, np.int32, (end - start) // 4, offset=start)
            while rest.size:
                yield rest[1 : 1 + rest[0]]
                rest = rest[1 + rest[0] :]
