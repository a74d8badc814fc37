"""The file that marks a folder as one that we saved: the format's version, and the other files."""

import hashlib
import json
from pathlib import Path

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError

MANIFEST = "shardwise.json"
FORMAT_VERSION = 1


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path) -> None:
    _write(folder, {name: digest_of(folder / name) for name in files_in(folder)})


def add_to_manifest(folder: Path, name: str) -> None:
    """So that the next save may still replace the folder."""
    _write(folder, listed_files(ModelSource(str(folder))) | {name: digest_of(folder / name)})


def _write(folder: Path, digests: dict[str, str]) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": digests}, indent=2) + "\n")


def listed_files(source: ModelSource) -> dict[str, str]:
    """With their digests. None are, unless we saved the model."""
    manifest = source.read_json(MANIFEST)
    if manifest is None:
        return {}
    version, files = manifest.get("format_version"), manifest.get("files")
    if type(version) is int and version > FORMAT_VERSION:
        raise ShardwiseError(
            f"{source.name} was saved in format version {version}, and this shardwise knows only "
            f"version {FORMAT_VERSION}. Upgrade shardwise."
        )
    if version != FORMAT_VERSION or not isinstance(files, dict):
        raise ShardwiseError(f"The {MANIFEST} of {source.name} lacks a valid format_version or files. Copy it again.")
    return files


def check_saved_files(source: ModelSource) -> None:
    source.prefetch(filenames := [name for name in listed_files(source) if not source.has_in_parts(name)])
    for filename in filenames:
        if source.find(filename) is None:
            raise ShardwiseError(
                f"{source.name} lacks {filename}, which was saved with it. Copy the folder again, or if the "
                f"file is meant to be gone, remove it from {MANIFEST}.{source.doubt(filename)}"
            )
