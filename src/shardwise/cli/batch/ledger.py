"""Which lines have been answered. The ids are kept on disk, so memory does not grow with the files."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardwise.cli.batch.requests import Line
from shardwise.cli.batch.results import Record
from shardwise.errors import InvalidArgument, explained

_SCHEMA = """
    PRAGMA cache_size = -256;  -- KiB
    PRAGMA journal_mode = OFF;
    CREATE TABLE records (id, digest, failed, PRIMARY KEY (id, digest)) WITHOUT ROWID;
    CREATE TABLE seen (key PRIMARY KEY, times) WITHOUT ROWID;
"""
_FAILURE = "The temporary index of ids cannot be written (TMPDIR sets its place)"


@dataclass(frozen=True)
class Entry:
    line: Line
    digest: str  # of the line and the run's settings
    state: Literal["open", "answered", "failed"]


class Ledger:
    def __init__(self, records: Iterable[Record], settings: object) -> None:
        self._settings = _digest(settings)
        self._index = sqlite3.connect("")  # a temporary file with no name, which a kill cannot leave behind
        self._index.executescript(_SCHEMA)
        rows = ((json.dumps(each["id"]), each["digest"], "error" in each) for each in records)
        with explained(_FAILURE):
            self._index.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", rows)

    def entries(self, lines: Iterable[Line]) -> Iterator[Entry]:
        self._index.execute("DELETE FROM seen")
        for line in lines:
            with explained(_FAILURE):
                entry = self._entry(line)
            yield entry

    def close(self) -> None:
        self._index.close()

    def _entry(self, line: Line) -> Entry:
        if not line.fault and self._count(json.dumps(line.id)) > 1:
            line = replace(line, fault=f"repeats the id {line.id!r}. Give each line its own.")
        digest, key = _digest([self._settings, line.content]), json.dumps(line.id)
        if line.fault:  # only their number tells equal lines apart
            digest = _digest([digest, self._count(f"#{digest}")])
        elif self._first("SELECT 1 FROM records WHERE id = ? AND digest != ? AND NOT failed", key, digest):
            raise InvalidArgument(
                f"The output has a result for the id {line.id!r} (line {line.number} of the input), but the line, "
                "the model or the flags have changed since. Remove that result, or give another --output."
            )
        failed = self._first("SELECT failed FROM records WHERE id = ? AND digest = ?", key, digest)
        return Entry(line, digest, "open" if failed is None else "failed" if failed else "answered")

    def _count(self, key: str) -> int:
        """How often it has been seen, with this time."""
        times = 1 + (self._first("SELECT times FROM seen WHERE key = ?", key) or 0)
        self._index.execute("INSERT OR REPLACE INTO seen VALUES (?, ?)", (key, times))
        return times

    def _first(self, query: str, *values: str) -> int | None:
        row = self._index.execute(query, values).fetchone()
        return None if row is None else int(row[0])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
