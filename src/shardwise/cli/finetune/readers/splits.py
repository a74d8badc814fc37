"""Which files make up the wanted split of a folder or of a data set on the Hub. `datasets` decides that."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from shardwise.cli.finetune.data_source import DATA_SUFFIXES, DataSource
from shardwise.cli.finetune.readers import library
from shardwise.errors import InvalidArgument, explained
from shardwise.logger import warn

Splits = dict[str, list[str]]  # the addresses of each split's files
_MOST_NAMED_FILES = 5
_PLAIN_TEXT = {".txt", ".md"}
_ENDING = re.compile(r"(\.\w+?)(\.(gz|bz2|xz|zst|lz4|zip))?$")
_UNAPPLIED = ("sample_by", "filters", "columns", "usecols", "skiprows", "nrows", "comment", "escapechar", "quoting")


class DataFile(NamedTuple):
    address: str
    name: str  # for messages


def files_of(source: DataSource) -> list[DataFile]:
    if source.is_file:
        return [DataFile(str(source.path), str(source.path))]
    with explained(f"{source} is not a file, and cannot be read as a folder or a data set on the Hub", InvalidArgument):
        splits = _splits_of_folder(source) if source.path.is_dir() else _splits_on_hub(source)
    return [DataFile(each, each.removeprefix("hf://datasets/")) for each in splits[_chosen(splits, source)]]


def _splits_of_folder(source: DataSource) -> Splits:
    datasets, folder = library.datasets(), source.path.resolve()
    if any((folder / name).exists() for name in ("dataset_dict.json", "state.json")):
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        parts = saved if isinstance(saved, dict) else {"train": saved}
        return {name: [each["filename"] for each in part.cache_files] for name, part in parts.items()}
    card = folder / "README.md"
    if source.options.dataset_config or (card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes())):
        with TemporaryDirectory() as cache:  # for a lock file
            builder = datasets.load_dataset_builder(str(folder), source.options.dataset_config, cache_dir=cache)
        return _splits_of(builder, source)
    return _splits_by_file_names(folder, source)


def _splits_by_file_names(folder: Path, source: DataSource) -> Splits:
    """A builder would keep only the files of the commonest type, and say nothing of the others."""
    finding, base = library.datasets().data_files, glob.escape(str(folder))
    present = finding.resolve_pattern("**", base)
    kinds = DATA_SUFFIXES - _PLAIN_TEXT
    if not any(_is_one_of(each, kinds) for each in present):  # beside other data, a text file is a note about it
        kinds = _PLAIN_TEXT
    found = finding.DataFilesDict.from_patterns(finding.get_data_patterns(base), base)
    splits = {
        str(name): [each for each in dict.fromkeys(files) if _is_one_of(each, kinds)] for name, files in found.items()
    }
    used = {each for files in splits.values() for each in files}
    if names := _named([each for each in present if each not in used], folder):
        warn(f"These files in {source} are not read, since they are of another type or in no split: {names}.")
    if not used:
        raise InvalidArgument(f"{source} has no JSON, CSV, Parquet, Arrow or text files.")
    stems = dict[str, str]()
    for each in sorted(used):
        if (twin := stems.setdefault(_ENDING.sub("", each), each)) != each:
            raise InvalidArgument(f"{twin} and {each} seem to hold the same data. Give one of them, or move one away.")
    is_default = splits.get("train") and not (source.options.split or source.is_evaluation)
    if is_default and (names := _named(sorted(used.difference(splits["train"])), folder)):
        warn(f"These files in {source} are not trained on, since their names put them in another split: {names}.")
    return {name: files for name, files in splits.items() if files}


def _named(files: list[str], folder: Path) -> str:
    names = (os.path.relpath(each, folder) for each in files[:_MOST_NAMED_FILES])
    return ", ".join(names) + ", ..." * (len(files) > _MOST_NAMED_FILES)


def _is_one_of(address: str, suffixes: set[str]) -> bool:
    ending = _ENDING.search(address)
    return ending is not None and ending[1].lower() in suffixes


def _splits_on_hub(source: DataSource) -> Splits:
    datasets, options, cache = library.datasets(), source.options, source.hub.get("cache_dir")
    builder = datasets.load_dataset_builder(
        source.place,
        options.dataset_config,
        revision=options.dataset_revision,
        token=source.hub.get("token"),
        cache_dir=cache and os.fspath(cache),
    )
    if builder.config.data_files:
        return _splits_of(builder, source)
    # The Hub is out of reach, and an earlier load_dataset left Arrow files in the cache.
    if options.dataset_revision:
        raise InvalidArgument(f"The Hub cannot be reached, and the cached {source} may not be that --dataset-revision.")
    return {name: [each["filename"] for each in part.cache_files] for name, part in builder.as_dataset().items()}


def _splits_of(builder: Any, source: DataSource) -> Splits:
    if builder.name not in ("json", "csv", "text", "parquet", "arrow"):
        raise InvalidArgument(f"{source} has files of the kind {builder.name}, not JSON, CSV, Parquet, Arrow or text.")
    if settings := [name for name in _UNAPPLIED if getattr(builder.config, name, None) not in (None, 0, "line")]:
        warn(f"The dataset card of {source} sets {', '.join(settings)}, which finetune does not apply.")
    return {str(name): list(files) for name, files in builder.config.data_files.items()}


def _chosen(splits: Collection[str], source: DataSource) -> str:
    usual = ["validation", "test"] if source.is_evaluation else ["train"]
    if source.is_evaluation and len(splits) == 1:  # files with no split in their names count as train
        usual += splits
    wanted = [source.options.split] if source.options.split else usual
    if found := next((name for name in wanted if name in splits), None):
        return found
    flag = "--eval-split" if source.is_evaluation else "--split"
    raise InvalidArgument(f"{source} has no split {wanted[0]!r}. Give {flag} with one of: {', '.join(splits)}.")
