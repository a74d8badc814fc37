"""Files whose names come from another file."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from shardwise.checkpoint.partial_file import PartialFile
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError


def find_listed(source: ModelSource, listing: str, filename: object) -> Path:
    """`filename` is relative to the folder of `listing`, the file that names it."""
    filename = _beside(source, listing, filename)
    path = source.find(filename)
    if path is None:
        raise ShardwiseError(f"{listing} names {filename}, which {source.name} lacks.{source.doubt(filename)}")
    return path


def find_listed_weights(source: ModelSource, listing: str, filenames: Sequence[object]) -> list[Path | PartialFile]:
    found = source.find_weights([_beside(source, listing, name) for name in filenames])
    return [each or find_listed(source, listing, name) for each, name in zip(found, filenames, strict=True)]


def _beside(source: ModelSource, listing: str, filename: object) -> str:
    if not isinstance(filename, str) or filename.startswith("/") or ".." in filename.split("/"):
        raise ShardwiseError(f"The {listing} of {source.name} names {filename!r}, which is no file in its folder.")
    return str(PurePosixPath(listing).parent / filename)
