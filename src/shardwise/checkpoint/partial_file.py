"""A weight file on the hub, of which this host keeps only some byte ranges.

Each range is a file of its own, named START-STOP, which appears only once it is complete. So there are no holes to read
by mistake, no locks between processes, and nothing that the hub's library could take for the whole file.
"""

import contextlib
import os
import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

import numpy as np

from shardwise.errors import ShardwiseError, file_errors
from shardwise.tensors.dtypes import Array

_PART_BYTES = 64 << 20  # at most this much of a request is lost to an interruption
_READ_AHEAD = 8 << 20
_ABANDONED_SECONDS = 3600
_UNFINISHED = ".incomplete"
_listings: dict[str, list[range]] = {}  # by folder: its parts when this process last looked, in order


@dataclass(frozen=True)
class PartialFile:
    record: Path  # stands for the file in messages and digests, and holds none of it
    folder: str  # of the parts
    size: int
    url: str  # at one commit
    token: str | bool | None = field(repr=False)

    def fill(self, rows: Array, places: list[int], limit: int) -> None:
        """Reads each row of bytes from its place. What is missing is downloaded, with some of what follows it."""
        if not rows.size:
            return
        starts = np.array(places)
        stops = starts + rows.shape[1]
        span = range(int(starts.min()), int(stops.max()))
        parts = _listings.get(self.folder, [])  # read once, since another thread may put an older one there
        if _lacking([span], parts) and _lacking([span], parts := self._look()):
            self.fetch(range(span.start, max(span.stop, min(span.start + _READ_AHEAD, limit))))
            parts = self._look()
        filled = span.start
        for part in _overlapping(span, parts):
            if part.start > filled:
                break
            firsts, lasts = np.maximum(starts, part.start), np.minimum(stops, part.stop)
            with file_errors(f"A part of {self.url} cannot be read"), self._path(part).open("rb", buffering=0) as file:
                for row in np.flatnonzero(firsts < lasts).tolist():
                    piece = rows[row, firsts[row] - places[row] : lasts[row] - places[row]]
                    if os.preadv(file.fileno(), [piece.data], firsts[row] - part.start) != len(piece):
                        raise ShardwiseError(f"{self._path(part)} is cut short. Try again.")
            filled = part.stop
        if filled < span.stop:
            raise ShardwiseError(f"Files in {self.folder} were removed while they were being read. Try again.")

    def missing(self, spans: Iterable[range]) -> list[range]:
        """What to download, in parts of a limited size."""
        gaps = _lacking(spans, self._look())
        return [gap[at : at + _PART_BYTES] for gap in gaps for at in range(0, len(gap), _PART_BYTES)]

    def fetch(self, span: range) -> None:
        for part in self.missing([span]):
            self.download(part)

    def download(self, part: range) -> None:
        from shardwise.checkpoint.hub_ranges import download_range  # a rank seldom gets here

        with written_whole(self._path(part)) as file:
            download_range(self.url, self.token, part, self.size, file)

    def head(self, size: int) -> bytes:
        """The first bytes, or all if there are fewer."""
        values = np.empty((1, min(size, self.size)), np.uint8)
        self.fetch(range(values.size))
        self.fill(values, [0], 0)
        return values.tobytes()

    @contextlib.contextmanager
    def padded_head(self, size: int) -> Iterator[Path]:
        """For a reader of headers: a temporary file of the full length, which has zeros after the first bytes."""
        with NamedTemporaryFile() as file:
            file.write(self.head(size))
            file.truncate(self.size)
            file.flush()
            yield Path(file.name)

    def _path(self, part: range) -> Path:
        return Path(self.folder, f"{part.start}-{part.stop}")

    def _look(self) -> list[range]:
        parts = []
        for path in Path(self.folder).glob("*"):
            with contextlib.suppress(OSError):  # another process may have renamed or removed it
                status = path.stat()
                if named := re.fullmatch(r"(\d+)-(\d+)", path.name):
                    parts += [part] if len(part := range(*map(int, named.groups()))) == status.st_size else []
                elif path.suffix == _UNFINISHED and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        # Processes that download at once may overlap. Without parts that lie in others, the stops ascend too.
        kept: list[range] = []
        for part in sorted(parts, key=lambda each: (each.start, -each.stop)):
            kept += [part] if not kept or part.stop > kept[-1].stop else []
        _listings[self.folder] = kept
        return kept


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[IO[bytes]]:
    """The file gets its name only once all of it is on the disk."""
    unfinished = path.with_name(os.urandom(8).hex() + _UNFINISHED)
    with file_errors(f"The download cannot be written to {path.parent}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def _overlapping(span: range, parts: list[range]) -> Iterator[range]:
    for index in range(bisect_right(parts, span.start, key=lambda part: part.stop), len(parts)):
        if parts[index].start >= span.stop:
            return
        yield parts[index]


def _lacking(spans: Iterable[range], parts: list[range]) -> list[range]:
    gaps = []
    for span in spans:
        position = span.start
        for part in _overlapping(span, parts):
            gaps.append(range(position, part.start))
            position = part.stop
        gaps.append(range(position, span.stop))
    return list(filter(None, gaps))
