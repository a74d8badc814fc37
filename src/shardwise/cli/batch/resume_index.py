"""Which lines have been answered. The ids are kept on disk, so memory does not grow with the files."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from shardwise.cli.batch.input_file import Line
from shardwise.cli.batch.output_file import Record, has_failed, id_of
from shardwise.errors import InvalidArgument, explained

_SCHEMA = """
    PRAGMA cache_size = -256;  -- KiB
    PRAGMA journal_mode = OFF;
    CREATE TABLE records (id, digest, failed, model, PRIMARY KEY (id, digest)) WITHOUT ROWID;
    CREATE TABLE seen (key PRIMARY KEY, times) WITHOUT ROWID;
"""
_FAILURE = "The temporary index of ids cannot be written (TMPDIR sets its place)"


@dataclass(frozen=True)
class IndexedLine:
    line: Line
    digest: str  # of the line and the run's settings
    state: Literal["open", "answered", "failed"]


class ResumeIndex:
    def __init__(self, records: Iterable[Record], settings: object) -> None:
        self._settings = digest_of(settings)
        self._index = sqlite3.connect("")  # a temporary file with no name, which a kill cannot leave behind
        self._index.executescript(_SCHEMA)
        rows = ((json.dumps(id_of(each)), each["digest"], has_failed(each), _model_of(each)) for each in records)
        with explained(_FAILURE):
            self._index.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", rows)

    @property
    def has_models(self) -> bool:
        return bool(self._first("SELECT 1 FROM records WHERE model IS NOT NULL"))

    def use_model(self, digest: str, output: Path) -> None:
        """Refuses it if the output has another's answers. A line that failed on another is open again."""
        other = self._index.execute("SELECT id FROM records WHERE model != ? AND NOT failed", [digest]).fetchone()
        if other:
            raise InvalidArgument(
                f"{output} has another model's answers, such as for the id {json.loads(other[0])!r}: the weights, the "
                "adapter, the config, the tokenizer or their flags have changed since. Give another --output."
            )
        with explained(_FAILURE):
            self._index.execute("DELETE FROM records WHERE model != ?", [digest])

    def entries(self, lines: Iterable[Line]) -> Iterator[IndexedLine]:
        self._index.execute("DELETE FROM seen")
        for line in lines:
            with explained(_FAILURE):
                entry = self._entry(line)
            yield entry

    def close(self) -> None:
        self._index.close()

    def _entry(self, line: Line) -> IndexedLine:
        if not line.fault and self._count(json.dumps(line.id)) > 1:
            line = replace(line, fault=f"repeats the id {line.id!r}. Give each line its own.")
        digest, key = digest_of([self._settings, line.content]), json.dumps(line.id)
        if line.fault:  # only their number tells equal lines apart
            digest = digest_of([digest, self._count(f"#{digest}")])
        elif self._first("SELECT 1 FROM records WHERE id = ? AND digest != ? AND NOT failed", key, digest):
            raise InvalidArgument(
                f"The output has a result for the id {line.id!r} (line {line.number} of the input), but the line, "
                "the model or the flags have changed since. Remove that result, or give another --output."
            )
        failed = self._first("SELECT failed FROM records WHERE id = ? AND digest = ?", key, digest)
        return IndexedLine(line, digest, "open" if failed is None else "failed" if failed else "answered")

    def _count(self, key: str) -> int:
        """How often it has been seen, with this time."""
        times = 1 + (self._first("SELECT times FROM seen WHERE key = ?", key) or 0)
        self._index.execute("INSERT OR REPLACE INTO seen VALUES (?, ?)", (key, times))
        return times

    def _first(self, query: str, *values: str) -> int | None:
        row = self._index.execute(query, values).fetchone()
        return None if row is None else int(row[0])


def _model_of(record: Record) -> str | None:
    """The first release recorded none."""
    return str(record["model_digest"]) if "model_digest" in record else None


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
