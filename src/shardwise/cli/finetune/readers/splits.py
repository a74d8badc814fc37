"""Which files make up the wanted split of a folder or of a data set on the Hub. `datasets` decides that."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from shardwise.cli.finetune.data_source import DATA_SUFFIXES, DataSource
from shardwise.cli.finetune.readers import library
from shardwise.errors import InvalidArgument, explained, warn

Splits = dict[str, list[str]]  # the addresses of each split's files
_MOST_NAMED_FILES = 5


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
    with TemporaryDirectory() as cache:  # for a lock file
        builder = datasets.load_dataset_builder(str(folder), source.options.dataset_config, cache_dir=cache)
    splits = _splits_of(builder)
    if len(builder.builder_configs) < 2:
        used = {each for files in splits.values() for each in files}
        if others := sorted(str(each.relative_to(folder)) for each in _data_files(folder) if str(each) not in used):
            names = ", ".join(others[:_MOST_NAMED_FILES]) + ", ..." * (len(others) > _MOST_NAMED_FILES)
            warn(f"These files in {source} are not read, since they are of another type or in no split: {names}.")
    return splits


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
        return _splits_of(builder)
    # The Hub is out of reach, and an earlier load_dataset left Arrow files in the cache.
    if options.dataset_revision:
        raise InvalidArgument(f"The Hub cannot be reached, and the cached {source} may not be that --dataset-revision.")
    return {name: [each["filename"] for each in part.cache_files] for name, part in builder.as_dataset().items()}


def _splits_of(builder: Any) -> Splits:
    if builder.name not in ("json", "csv", "text", "parquet", "arrow"):
        raise ValueError(f"its files are of the kind {builder.name}, and not JSON, CSV, Parquet, Arrow or text.")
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


def _data_files(folder: Path) -> Iterator[Path]:
    ignored = library.datasets().data_files.FILES_TO_IGNORE
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        is_data = {*DATA_SUFFIXES, ".xlsx", ".xls", ".zip"}.intersection(map(str.lower, path.suffixes))
        if is_data and not is_hidden and path.name not in ignored and path.is_file():
            yield path
