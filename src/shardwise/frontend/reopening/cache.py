"""What opening a model of an optimized family settles, kept in the disk cache while its files are untouched."""

import contextlib
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.checkpoint.code_version import code_version
from shardwise.checkpoint.digests import FileState, files_behind
from shardwise.checkpoint.disk_cache import open_entry, size_limit, write_entry
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError, warn, without_warnings
from shardwise.frontend.reopening.files import OpenedFiles
from shardwise.frontend.reopening.tokenizer import Lazy, LazyTokenizer, TokenizerFacts
from shardwise.frontend.reopening.warning_log import WarningLog
from shardwise.frontend.save import ModelFiles
from shardwise.planning.layout import Layout, ModelWeights
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.sources import other_source
from shardwise.tensors.dtypes import MODEL_DTYPES, Array

_LIBRARIES = ("transformers", "tokenizers", "jinja2", "torch", "peft", "gguf", "numpy")
_OPTIONAL_LIBRARIES = ("sentencepiece", "tiktoken", "mistral_common")  # they decide how a tokenizer is read
# Options that play no part until the model is laid out, which every start does anew.
_OF_THE_LAYOUT = ("tp", "shares", "threads", "kv_cache_tokens", "memory_fraction", "timeout")
_States = dict[ModelSource, list[FileState]]


@dataclass(frozen=True)
class _Record:
    weights: ModelWeights
    draft: ModelWeights | None
    weights_key: str | None
    generation: Mapping[str, Any]
    other_eos: list[Any]
    tokenizer: TokenizerFacts | None
    warnings: list[str]
    watched: list[FileState]  # more than the key covers


class Reopened:
    """A model as its first opening read it."""

    def __init__(self, record: _Record, backend_json: Array, pickled_files: Array) -> None:
        self._record, self._backend_json, self._pickled_files = record, backend_json, pickled_files
        self.weights, self.draft, self.weights_key = record.weights, record.draft, record.weights_key

    def open_files(self) -> OpenedFiles:
        """Most of its time goes to the tokenizer, so the ranks should have their job first."""
        record, whole = self._record, Lazy(partial(pickle.loads, self._pickled_files.tobytes()))
        tokenizer = LazyTokenizer(record.tokenizer, self._backend_json.tobytes(), whole) if record.tokenizer else None
        return OpenedFiles(tokenizer, record.generation, record.other_eos, whole)


class OpeningCache:
    """It stays out of a program that has imported transformers, since that may have patched it or added to it."""

    def __init__(self, model_config: ModelConfig) -> None:
        self._model_config, options = model_config, model_config.options
        is_wanted = size_limit() and "transformers" not in sys.modules and options.cluster is None
        is_named = isinstance(options.tokenizer, str | os.PathLike | None)
        self._version = code_version(*_LIBRARIES, *_OPTIONAL_LIBRARIES) if is_wanted and is_named else None
        self.log = WarningLog()
        self._states: _States = {}  # before anything was read
        self._entry: tuple[str, list[Array]] | None = None

    def find(self) -> Reopened | None:
        """Gives the warnings of the first opening again. The Hub is asked about a revision as at any other start."""
        if not self._version:
            return None
        try:
            self._states = _states_of(self._list_sources())
        except (ShardwiseError, OSError):  # opening the model will report it
            self._version = None
            return None
        if (entry := open_entry(self._key(self._states))) is None:
            return None
        with entry.file:
            pickled, backend_json, pickled_files = entry.mapped()
        record: _Record = pickle.loads(pickled.data)
        if any(FileState.of(each.path).stamp != each.stamp for each in record.watched):
            return None
        for message in record.warnings:
            warn(message)
        return Reopened(record, backend_json, pickled_files)

    def prepare(self, layout: Layout, weights_key: str | None, files: ModelFiles) -> None:
        """Makes the entry while the ranks load, if this model can have one."""
        has_own_code = files.code or not type(files.config).__module__.startswith("transformers.")
        if self._version and not has_own_code:
            with contextlib.suppress(Exception):  # such as what cannot be pickled, which only loses the entry
                self._entry = self._make_entry(layout, weights_key, files)

    def write(self) -> None:
        """For when the ranks have loaded, which shows that the files were as their headers said."""
        if self._entry and (file := write_entry(*self._entry)):
            file.close()

    def _make_entry(self, layout: Layout, weights_key: str | None, files: ModelFiles) -> tuple[str, list[Array]] | None:
        from shardwise.frontend.reopening.tokenizer_check import describe

        weights = layout.weights, layout.draft.weights if layout.draft else None
        watched = list(map(FileState.of, [*files_behind(weights), *_editable_modules()]))
        states = _states_of(self._states)
        is_as_read = all(_is_as_read(each, self._states[each], states[each]) for each in states)
        if not is_as_read or not all(each.is_lasting for each in watched):
            return None
        if (described := (None, b"") if files.tokenizer is None else describe(files.tokenizer)) is None:
            return None
        facts, backend_json = described
        other_eos = OpenedFiles.of(files).other_eos
        record = _Record(*weights, weights_key, files.generation, other_eos, facts, self.log.messages, watched)
        parts = pickle.dumps(record), backend_json, pickle.dumps(files)
        return self._key(states), [np.frombuffer(each, np.uint8) for each in parts]

    def _list_sources(self) -> list[ModelSource]:
        config, sources = self._model_config, []
        for each in filter(None, (config.adapted_source, config.draft_source)):
            sources += [each, each.whole, *each.adapters]
        if config.options.tokenizer is not None:
            sources += [named := other_source(config.options.tokenizer, config.options), named.tokenizer_source]
        return sources

    def _key(self, states: _States) -> str:
        options, available = self._model_config.options, self._model_config.available
        with without_warnings():
            dtypes = [available.platform.runnable_dtype(each, available.gpus) for each in MODEL_DTYPES]
        parts = [
            self._version,
            [getattr(options, each.name) for each in fields(options) if each.name not in (*_OF_THE_LAYOUT, "token")],
            [available.platform.name, dtypes],
            [(each.name, each.obstacle_to_listing) for each in states],  # files may then have been missing
            [(str(each.path), each.stamp) for files in states.values() for each in files],
            [logging.getLogger("shardwise").isEnabledFor(logging.WARNING), os.environ.get("TRANSFORMERS_VERBOSITY")],
        ]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _states_of(sources: Iterable[ModelSource]) -> _States:
    return {each: list(map(FileState.of, each.local_files())) for each in dict.fromkeys(sources)}


def _is_as_read(source: ModelSource, before: list[FileState], after: list[FileState]) -> bool:
    """A Hub snapshot gains files as they are downloaded, but its revision must not have moved on meanwhile."""
    if source.is_folder:
        return before == after and all(each.is_settled for each in before)
    return {(each.path, each.stamp) for each in before} <= {(each.path, each.stamp) for each in after}


def _editable_modules() -> list[Path]:
    """Those of transformers that ran, if it is a checkout, whose files change with no installation."""
    modules = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] == "transformers"]
    files = filter(None, (vars(each).get("__file__") for each in modules))
    return [Path(file) for file in files if "-packages/" not in file]
