"""What opening a model of an optimized family settles, kept in the disk cache while its files are untouched."""

import contextlib
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from shardwise.autoshard.generation.image_processor import ImageProcessor, ProcessorFacts
from shardwise.checkpoint.code_version import code_version
from shardwise.checkpoint.companions import Companions
from shardwise.checkpoint.digests import FileState, files_behind
from shardwise.checkpoint.disk_cache import open_entry, size_limit, write_entry
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError
from shardwise.frontend.reopening.files import OpenedFiles
from shardwise.frontend.reopening.tokenizer import Lazy, LazyTokenizer, TokenizerFacts
from shardwise.frontend.reopening.warning_log import WarningLog
from shardwise.frontend.save import ModelFiles
from shardwise.logger import warn, without_warnings
from shardwise.planning.layout import Layout, ModelWeights
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.sources import other_source
from shardwise.tensors.dtypes import MODEL_DTYPES, Array

_LIBRARIES = ("transformers", "tokenizers", "jinja2", "torch", "peft", "gguf", "numpy")
# These decide how a tokenizer or a processor is read.
_OPTIONAL_LIBRARIES = ("sentencepiece", "tiktoken", "mistral_common", "PIL", "torchvision")
# Options that play no part until the model is laid out, which every start does anew.
_OF_THE_LAYOUT = ("tp", "shares", "threads", "kv_cache_tokens", "memory_fraction", "timeout")
_States = dict[ModelSource, list[FileState]]


@dataclass(frozen=True)
class _Record:
    """It holds no `ModelSource`, which may have a token, and nothing of transformers."""

    weights: ModelWeights
    draft: ModelWeights | None
    weights_key: str | None
    generation: Mapping[str, Any]
    other_eos: list[Any]
    tokenizer: TokenizerFacts | None
    images: ProcessorFacts | str | None
    image_token_id: int
    has_companions: bool
    warnings: list[str]
    watched: list[FileState]  # more than the key covers


class Reopened:
    """A model as its first opening read it."""

    def __init__(self, record: _Record, backend_json: Array, pickled: Array, source: ModelSource) -> None:
        self._record, self._backend_json, self._pickled, self._source = record, backend_json, pickled, source
        self.weights, self.draft, self.weights_key = record.weights, record.draft, record.weights_key
        if tower := self.weights.tower:
            self.weights = replace(self.weights, tower=replace(tower, source=source.whole))

    def open_files(self) -> OpenedFiles:
        """Most of its time goes to the tokenizer, so the ranks should have their job first."""
        record, pickled = self._record, self._pickled.tobytes()
        companions = Companions(self._source) if record.has_companions else None
        files_and_processor = Lazy(lambda: pickle.loads(pickled))
        whole = Lazy(lambda: replace(files_and_processor()[0], code=companions))
        tokenizer = LazyTokenizer(record.tokenizer, self._backend_json.tobytes(), whole) if record.tokenizer else None
        facts = record.images
        images = ImageProcessor(facts, lambda: files_and_processor()[1]) if isinstance(facts, ProcessorFacts) else facts
        return OpenedFiles(tokenizer, record.generation, record.other_eos, whole, images, record.image_token_id)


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
        return Reopened(record, backend_json, pickled_files, self._model_config.adapted_source)

    def prepare(self, layout: Layout, weights_key: str | None, opened: OpenedFiles) -> None:
        """Makes the entry while the ranks load, if this model can have one."""
        if self._version and _can_be_kept(layout, opened):
            with contextlib.suppress(Exception):  # such as what cannot be pickled, which only loses the entry
                self._entry = self._make_entry(layout, weights_key, opened)

    def write(self) -> None:
        """For when the ranks have loaded, which shows that the files were as their headers said."""
        if self._entry and (file := write_entry(*self._entry)):
            file.close()

    def _make_entry(
        self, layout: Layout, weights_key: str | None, opened: OpenedFiles
    ) -> tuple[str, list[Array]] | None:
        from shardwise.frontend.reopening.tokenizer_check import describe

        files, images, tower = opened.whole(), opened.images, layout.weights.tower
        tower = tower and replace(tower, source=cast(ModelSource, None), config=None)
        draft = replace(layout.draft.weights, tower=None) if layout.draft else None
        weights = replace(layout.weights, tower=tower), draft
        watched = list(map(FileState.of, [*files_behind(weights), *_editable_modules()]))
        states = _states_of(self._states)
        is_as_read = all(_is_as_read(each, self._states[each], states[each]) for each in states)
        if not is_as_read or not all(each.is_lasting for each in watched):
            return None
        if (described := (None, b"") if files.tokenizer is None else describe(files.tokenizer)) is None:
            return None
        facts, backend_json = described
        record = _Record(
            *weights,
            weights_key,
            opened.generation,
            opened.other_eos,
            facts,
            images.facts if isinstance(images, ImageProcessor) else images,
            opened.image_token_id,
            files.code is not None,
            self.log.messages,
            watched,
        )
        parts = pickle.dumps(record), backend_json, _pickle_whole(replace(files, code=None), images)
        return self._key(states), [np.frombuffer(each, np.uint8) for each in parts]

    def _list_sources(self) -> list[ModelSource]:
        config, sources = self._model_config, []
        for each in filter(None, (config.adapted_source, config.draft_source)):
            sources += [each, each.whole, *each.adapters]
        sources += config.unmerged_sources.values()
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


def _can_be_kept(layout: Layout, opened: OpenedFiles) -> bool:
    """Not with a model's own code, adapters for its tower, or a failure that may pass."""
    tower, images = layout.weights.tower, opened.images
    if isinstance(images, str):
        from shardwise.autoshard.generation.vision import FAILED_TO_LOAD

        if images.startswith(FAILED_TO_LOAD):
            return False
    if tower and (tower.adapters or tower.source.trust_remote_code):
        return False
    return type(opened.whole().config).__module__.startswith("transformers.")


def _pickle_whole(files: ModelFiles, images: ImageProcessor | str | None) -> bytes:
    if not isinstance(images, ImageProcessor):
        return pickle.dumps((files, None))
    from shardwise.autoshard.generation.vision import pickle_with_processor

    return pickle_with_processor((files, images.load()))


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
