"""Telling whether a model's files are still those that a batch, a training run or a server began with."""

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from threading import Thread
from typing import Any, Generic, Protocol, TypeVar

from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.digests import FileState, digests_of, files_behind
from shardwise.checkpoint.source import ADAPTER_CONFIG, TOKENIZER_PARTS, ModelSource
from shardwise.config import Options
from shardwise.errors import ShardwiseError, explained
from shardwise.logger import without_warnings
from shardwise.planning.sources import adapted_source, adapter_source, model_source, other_source, unmerged_sources

Identity = dict[str, list[str]]  # the digests of the files of each part: weights, adapter, config and tokenizer
_ADAPTER = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "chat_template.jinja")
_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")  # of sentence-transformers


class ModelChanged(ShardwiseError):
    """The files are no longer those of the model that was first loaded."""


class Snapshot:
    """The files that a model is read from, as they are now. Missing ones are downloaded, and none is read whole."""

    def __init__(self, model: object, options: Mapping[str, Any]) -> None:
        with without_warnings():
            found = _files_of(model, Options(**options))
        self.files = {part: list(map(FileState.of, paths)) for part, paths in found.items()}
        self._identity: Identity | None = None

    def identity(self) -> Identity:
        """It does not depend on where the files are. Only the first call on a machine reads them."""
        if self._identity is None:
            self._identity = {part: sorted(digests_of(files)) for part, files in self.files.items()}
        return self._identity

    def is_as(self, before: Mapping[Path, FileState]) -> bool:
        """Whether none of the files was written since `local_files` gave `before`."""
        folders = {path.parent for path in before}
        watched = (file for files in self.files.values() for file in files if file.path.parent in folders)
        return all(file.path in before and before[file.path].stamp == file.stamp for file in watched)

    @property
    def stamps(self) -> list[tuple[int, ...]]:
        return [file.stamp for files in self.files.values() for file in files]


def local_files(model: object, options: Mapping[str, Any]) -> dict[Path, FileState]:
    """All that lies in the folders that were named. Unlike a snapshot it imports nothing, so it delays no start."""
    checked = Options(**options)
    named = model_source(model, checked), adapter_source(checked), *unmerged_sources(checked).values()
    sources = [each for each in named if each and each.is_folder]
    folders = [Path(each.name).parent if each.is_gguf else Path(each.name) for each in sources]
    return {path: FileState.of(path) for folder in folders for path in folder.glob("*")}


def changed_parts(former: Mapping[str, object], present: Mapping[str, object]) -> str:
    """Such as "weights and config", among the parts of `former`. Empty if they are the same."""
    return " and ".join(part for part in former if former[part] != present.get(part))


class _Closable(Protocol):
    def close(self) -> None: ...


Model = TypeVar("Model", bound=_Closable)


class SameModelLoader(Generic[Model]):
    """Calls `load(options)`. From the second call on, it raises ModelChanged rather than give another model.

    The first call is no slower than `load`: the files are listed and hashed afterwards, in the background.
    """

    def __init__(self, load: Callable[[Mapping[str, Any]], Model], model: str, options: Mapping[str, Any]) -> None:
        self._load, self._model, self._options = load, model, dict(options)
        self._before: Mapping[Path, FileState] = {}
        self._first: Future[Snapshot | None] | None = None

    def __call__(self) -> Model:
        if self._first is None:
            self._before = local_files(self._model, self._options)
            loaded = self._load(self._options)
            self._first = Future()
            Thread(target=self._remember, args=(self._first,), name="shardwise", daemon=True).start()
            return loaded
        self._check(self._first.result())
        with ExitStack() as on_failure:
            on_failure.callback((loaded := self._load(self._options)).close)
            self._check(self._first.result())
            on_failure.pop_all()
        return loaded

    def _remember(self, first: Future[Snapshot | None]) -> None:
        with suppress(Exception):  # without a snapshot or its digests, any write counts as a change
            self._stay_at_commit()
            if (snapshot := Snapshot(self._model, self._options)).is_as(self._before):
                first.set_result(snapshot)
                snapshot.identity()
        if not first.done():
            first.set_result(None)

    def _stay_at_commit(self) -> None:
        """A branch on the hub may move on, while the files of the loaded commit stay in the cache."""
        source = model_source(self._model, Options(**self._options))
        if not source.is_folder and (folder := source.local_folder()):
            commits = (each.name for each in (folder, *folder.parents) if each.parent.name == "snapshots")
            self._options["revision"] = next(commits, source.revision)

    def _check(self, former: Snapshot | None) -> None:
        present, parts = Snapshot(self._model, self._options), "files"
        if former.stamps == present.stamps if former else present.is_as(self._before):
            return
        identity = present.identity()
        with suppress(ShardwiseError):  # they were replaced before they were hashed
            parts = changed_parts(former.identity(), identity) if former else parts
        if parts:
            raise ModelChanged(
                f"The {parts} of {self._model} changed after it was loaded, so it would now be another model under "
                "the same name. Start the server again to use it."
            )


def _files_of(model: object, options: Options) -> dict[str, list[Path]]:
    source = adapted_source(model, options, in_parts=options.cluster is not None)
    whole, modules = source.whole, _module_files(source.whole)
    tensors = {}
    if not options.random_weights and (not modules or whole.find("config.json")):
        tensors = dict(read_catalog(whole, whole.read_config(dict(options.config_overrides or {}))))
    tokenizer = (
        other_source(options.tokenizer, options)
        if isinstance(options.tokenizer, str | Path)
        else source.tokenizer_source
    )
    return {
        "weights": files_behind(tensors) + modules,
        "adapter": [path for adapter in source.adapters for path in _found(adapter, _ADAPTER)],
        **{f"adapter {name!r}": _found(each, _ADAPTER) for name, each in unmerged_sources(options).items()},
        "config": _found(whole, ["config.json"]) + _found(source.generation_source, ["generation_config.json"]),
        "tokenizer": _found(tokenizer, TOKENIZER_PARTS),
    }


def _module_files(source: ModelSource) -> list[Path]:
    if (listing := source.find("modules.json")) is None:
        return []
    with explained(f"{listing} is not valid"):
        folders = [PurePosixPath(each["path"]) for each in json.loads(listing.read_bytes()) if each["path"]]
    return [listing, *_found(source, [str(folder / name) for folder in folders for name in _OF_A_MODULE])]


def _found(source: ModelSource, names: Sequence[str]) -> list[Path]:
    return list(filter(None, map(source.find, names)))
