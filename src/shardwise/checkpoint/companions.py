"""The files that go with a model's weights: its tokenizer, its processor, its pooling and its own code."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError, explained
from shardwise.logger import warn

_PROCESSOR = "*processor_config.json"
_TOKENIZER = (
    *("tokenizer*.json", "tekken.json", "*vocab*.json", "*vocab*.txt", "*merges.txt", "*.codes", "dict.txt"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "special_tokens_map.json", "added_tokens.json"),
    *("normalizer.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_MODULES = "modules.json"
_PIPELINE = (_MODULES, "config_sentence_transformers.json", "sentence_*_config.json")
_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")


class Companions:
    """A folder's are read at once, since it may be gone by the time of a save. The hub's are fetched only then."""

    def __init__(
        self, source: ModelSource, only_code: bool = False, with_tokenizer: bool = True, with_pipeline: bool = False
    ) -> None:
        """The pipeline is that of sentence-transformers, which says how an embedder pools its states."""
        of_model = ["*.py"] * source.trust_remote_code + [_PROCESSOR] * (not only_code)
        wanted = [(source.whole, of_model)]
        if with_tokenizer and not only_code:
            wanted.append((source.tokenizer_source, list(_TOKENIZER)))
        if with_pipeline:
            wanted.append((source.applied_to or source, list(_PIPELINE)))
        self._on_hub = [(each, patterns) for each, patterns in wanted if not each.is_folder]
        self._files = [_read(each, patterns) for each, patterns in wanted if each.is_folder]

    def write(self, folder: Path) -> None:
        for files in [*self._files, *(_fetch(*each) for each in self._on_hub)]:
            for name, data in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)


def _fetch(source: ModelSource, patterns: list[str]) -> Mapping[str, bytes]:
    obstacle: object
    try:
        files, obstacle = _read(source, patterns), source.obstacle_to_listing
    except ShardwiseError as error:  # no reason to lose the weights
        cached = source.local_folder()
        files, obstacle = _read(ModelSource(str(cached)), patterns) if cached else {}, error
    if obstacle:
        warn(f"Only the cached tokenizer and processor files of {source.name} are saved: {obstacle}")
    return files


def _read(source: ModelSource, patterns: list[str]) -> Mapping[str, bytes]:
    with explained(f"The files of {source.name} cannot be read"):
        found = source.find_all(patterns)
        if _MODULES in found:
            folders = [PurePosixPath(each["path"]) for each in json.loads(found[_MODULES].read_bytes()) if each["path"]]
            inside = [each for each in folders if not each.is_absolute() and ".." not in each.parts]
            found |= source.find_all([str(each / name) for each in inside if each.parts for name in _OF_A_MODULE])
        return {name: path.read_bytes() for name, path in found.items()}
