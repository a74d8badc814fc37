"""The encoded data on disk, so that memory does not grow with it."""

import hashlib
import shutil
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from shardwise.cli.finetune.encoder import TrainingSequence

Packed = NDArray[np.int32]  # a sequence's ids, with the bits of those flipped that are not trained


@dataclass(frozen=True)
class TokenFile:
    """Each sequence is its length and its packed ids.

    After them all come each line's number of tokens, and then each line's offset and the last's end.
    """

    path: Path
    lines: int
    digest: str
    is_preference: bool = False  # each line is then two sequences: the chosen one, and the rejected one

    @staticmethod
    def write(path: Path, lines: Iterable[Sequence[TrainingSequence]]) -> "TokenFile":
        return TokenFile.write_packed(path, ([pack(each) for each in sequences] for sequences in lines))

    @staticmethod
    def write_packed(path: Path, lines: Iterable[Sequence[bytes]]) -> "TokenFile":
        digest, count = hashlib.sha256(), 0
        with path.open("wb") as file, TemporaryFile(dir=path.parent) as ends, TemporaryFile(dir=path.parent) as lengths:
            ends.write(struct.pack("q", 0))
            for sequences in lines:
                file.write(packed := b"".join(sequences))
                digest.update(packed)
                ends.write(struct.pack("q", file.tell()))
                lengths.write(struct.pack("i", len(packed) // 4 - len(sequences)))
                count += 1
            for table in (lengths, ends):
                table.seek(0)
                shutil.copyfileobj(table, file)
            ends.seek(0)
            while piece := ends.read(1 << 16):
                digest.update(piece)
        return TokenFile(path, count, digest.hexdigest())

    def read(self, lines: Iterable[int]) -> Iterator[Packed]:
        """The sequences of these lines."""
        table = self._table_of_offsets
        for line in lines:
            start, end = np.fromfile(self.path, np.int64, 2, offset=table + 8 * line).tolist()
            rest = np.fromfile(self.path, np.int32, (end - start) // 4, offset=start)
            while rest.size:
                yield rest[1 : 1 + rest[0]]
                rest = rest[1 + rest[0] :]

    def lengths(self) -> NDArray[np.int32]:
        """Each line's number of tokens, over all its sequences. It maps the file, and reads nothing yet."""
        return np.memmap(self.path, np.int32, "r", self._table_of_offsets - 4 * self.lines, (self.lines,))

    @property
    def _table_of_offsets(self) -> int:
        return self.path.stat().st_size - 8 * (self.lines + 1)


def pack(sequence: TrainingSequence) -> bytes:
    ids, trained = sequence
    return np.concatenate([[len(ids)], np.where(trained, ids, np.invert(ids))], dtype=np.int32).tobytes()
