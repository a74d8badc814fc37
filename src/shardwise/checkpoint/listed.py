"""Files whose names come from another file."""

from pathlib import Path, PurePosixPath

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError


def find_listed(source: ModelSource, listing: str, filename: object) -> Path:
    """`filename` is relative to the folder of `listing`, the file that names it."""
    if not isinstance(filename, str) or filename.startswith("/") or ".." in filename.split("/"):
        raise ShardwiseError(f"The {listing} of {source.name} names {filename!r}, which is no file in its folder.")
    filename = str(PurePosixPath(listing).parent / filename)
    path = source.find(filename)
    if path is None:
        raise ShardwiseError(f"{listing} names {filename}, which {source.name} lacks.{source.doubt(filename)}")
    return path
