"""Files whose names come from another file."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError


def find_listed(source: ModelSource, listing: str, filename: object) -> Path:
    """`filename` is relative to the folder of `listing`, the file that names it."""
    filename = _beside(source, listing, filename)
    path = source.find(filename)
    if path is None:
        raise ShardwiseError(f"{listing} names {filename}, which {source.name} lacks.{source.doubt(filename)}")
    return path


def find_all_listed(source: ModelSource, listing: str, filenames: Sequence[object]) -> list[Path]:
    source.prefetch([_beside(source, listing, name) for name in filenames])
    return [find_listed(source, listing, name) for name in filenames]


def _beside(source: ModelSource, listing: str, filename: object) -> str:
    if not isinstance(filename, str) or filename.startswith("/") or ".." in filename.split("/"):
        raise ShardwiseError(f"The {listing} of {source.name} names {filename!r}, which is no file in its folder.")
    return str(PurePosixPath(listing).parent / filename)
