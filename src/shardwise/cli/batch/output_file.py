"""The output file. It is the only record of what is done, so there is no second file to disagree with it."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from shardwise.checkpoint.atomic_folder import try_lock
from shardwise.errors import InvalidArgument, file_errors

Record = dict[str, Any]
_START = b'{"id": '


@dataclass(frozen=True)
class Answer:
    result: Record
    extra: Record  # the line's fields that are only data
    reserved: Collection[str] = ()  # the names that other lines' results may have
    tokens: int = 0

    def record(self, digest: str, model_digest: str) -> Record:
        record = self.result | {"digest": digest, "model_digest": model_digest}
        taken = {*record, *self.reserved}
        for name, value in self.extra.items():
            free = name
            while free in taken or (free != name and free in self.extra):
                free = f"input_{free}"
            record[free] = value
        return record


def id_of(record: Record) -> Any:
    """Of its line. In OpenAI's shape, the only one whose error is null or an object, "id" names the result."""
    return record["id"] if isinstance(record.get("error", ""), str) else record.get("custom_id")


def has_failed(record: Record) -> bool:
    return record.get("error") is not None


@dataclass(frozen=True)
class OutputFile:
    path: Path
    _file: BinaryIO

    def recover(self) -> Iterator[Record]:
        """The records of former runs. A last line that a kill cut short is removed."""
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            try:
                record = json.loads(line) if line.strip() else None
            except ValueError:
                if not _is_torn(line):
                    raise self._foreign(number) from None
                self._file.truncate(self._file.tell() - len(line))
                return
            if isinstance(record, dict) and "id" in record and isinstance(record.get("digest"), str):
                yield record
            elif line.strip():
                raise self._foreign(number)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def append(self, record: Record) -> None:
        with file_errors(f"The output {self.path} cannot be written"):
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()

    def _foreign(self, number: int) -> InvalidArgument:
        return InvalidArgument(
            f"Line {number} of {self.path} is not a result of this command, so nothing is added to the file. "
            "Give another --output, or remove that line."
        )


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    with file_errors(failure := f"The output {path} cannot be written"):
        if path.exists() and not path.is_file():
            raise InvalidArgument(f"--output must be a file, from which a run can resume, and {path} is none.")
        if not path.parent.is_dir():
            raise InvalidArgument(f"{failure}, since there is no folder {path.parent}.")
        file = path.open("a+b")
    try:
        if not try_lock(file):
            raise InvalidArgument(f"Another run is writing to {path}. Wait for it, or give another --output.")
        yield OutputFile(path, file)
        with file_errors(failure):
            os.fsync(file)
    finally:
        with file_errors(failure):  # it tries again to write what did not fit
            file.close()


def _is_torn(line: bytes) -> bool:
    written = line.rstrip(b"\0")  # as a power cut may leave
    return not line.endswith(b"\n") and _START.startswith(written[: len(_START)])
